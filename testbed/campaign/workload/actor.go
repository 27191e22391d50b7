package workload

import (
	"cmp"
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// An actor is one of the goroutines that share a worker's Client.
type actor struct {
	*Worker
	rng      *rand.Rand
	names    []string
	finished history.Grant // the latest that it has tried to release
}

// run takes a turn on each tick. A worker's actors tick together, which gives the Client requests to batch.
func (a *actor) run(ctx context.Context, start time.Time) {
	tick := cmp.Or(a.cfg.Tick, 500*time.Millisecond)
	for sleep(ctx, tick-time.Since(start)%tick) {
		a.turn(a.client.Load())
	}
}

func (a *actor) turn(c *client) {
	switch n := a.rng.IntN(30); {
	case a.cfg.Semaphore && a.rng.IntN(2) == 0:
		patient := a.wish(history.OpDoAny, 4)
		patient.timeout = 12 * time.Second
		a.do(c, patient)
	case n < 3:
		a.hold(c, a.acquire(c, a.wish(history.OpTryAcquire, 1)))
	case n < 5:
		for range 3 {
			a.onItsHeels(c)
		}
	case n < 7:
		a.hold(c, a.acquire(c, a.wish(history.OpAcquire, 1)))
	case n < 9:
		a.do(c, a.wish(history.OpDo, 1))
	case n < 12:
		a.do(c, a.wish(history.OpDoAll, 2+a.rng.IntN(2)))
	case n < 15:
		a.do(c, a.wish(history.OpDoAny, 2+a.rng.IntN(3)))
	case n < 16:
		a.twins(c)
	case n < 17:
		a.crowd(c)
	case n < 20:
		a.detach(c)
	case n < 21: // The second and third may be given the lease of an earlier one.
		for range 3 {
			a.detach(c)
		}
	case n < 23:
		if g, ok, err := a.resource.Take(); a.fine(err) && ok {
			a.holdGrant(c, g, a.cfg.TTL, time.Time{})
		}
	case n < 24:
		a.list(c)
	case n < 27:
		a.inspect(c)
	case a.finished.Token == 0:
	case n < 28: // by now the name may well have a new holder, with the same identity
		a.release(c, a.finished)
	case n < 29:
		a.renew(c, a.finished)
	default:
		a.compare(c, a.finished)
	}
}

// twins asks twice at once for one name, as one holder. The two records would look the same.
func (a *actor) twins(c *client) {
	first, second := a.anyWish(), a.anyWish()
	first.Grant.Holder, second.Grant.Holder, second.Names[0] = sharedHolder, sharedHolder, first.Names[0]
	a.together(c, first, second)
}

// onItsHeels has one call give up with its grant in flight, and a second ask for the same name while that is swept away.
func (a *actor) onItsHeels(c *client) {
	first, second := a.wish(history.OpTryAcquire, 1), a.wish(history.OpTryAcquire, 1)
	first.timeout, second.Names, second.TTL = 200*time.Microsecond<<a.rng.IntN(6), first.Names, first.TTL
	if second.after = first.timeout / 2; a.rng.IntN(2) == 0 {
		second.Grant.Holder, second.Note, first.Note = first.Grant.Holder, "", ""
	}
	a.together(c, first, second)
}

// crowd asks for many locks at once, with some twins among them.
func (a *actor) crowd(c *client) {
	quiet := &actor{Worker: a.Worker, rng: a.rng, names: quietNames()}
	wishes := []wish{a.anyWish()}
	for range 7 {
		wishes = append(wishes, quiet.anyWish())
	}
	a.together(c, wishes...)
}

func (a *actor) together(c *client, wishes ...wish) {
	var all sync.WaitGroup
	for _, w := range wishes {
		one := &actor{Worker: a.Worker, rng: rand.New(rand.NewPCG(a.rng.Uint64(), 0))}
		all.Go(func() {
			time.Sleep(w.after)
			if w.Op == history.OpTryAcquire {
				one.hold(c, one.acquire(c, w))
			} else {
				one.do(c, w)
			}
		})
	}
	all.Wait()
}

func (a *actor) anyWish() wish {
	ops := []history.Op{history.OpTryAcquire, history.OpDo, history.OpDoAll, history.OpDoAny}
	i := a.rng.IntN(len(ops))
	return a.wish(ops[i], 1+i/2)
}

// stay holds one lock after another for several leases each. Only a lock that spans the whole of a leader's freeze is
// one that the leader can end early, and those of run are too short.
func (a *actor) stay(ctx context.Context) {
	for sleep(ctx, time.Second) {
		c := a.client.Load()
		lock := a.acquire(c, a.wish(history.OpAcquire, 1))
		if lock == nil {
			continue
		}
		held, cancel := context.WithCancel(lock.Context())
		stop := context.AfterFunc(ctx, cancel)
		a.holdFor(c, lock, pause{between(a.rng, 3*a.cfg.TTL, 9*a.cfg.TTL), held.Done()})
		stop()
		cancel()
	}
}

// queue waits patiently, again and again, mostly for the first of its names. The holds are long enough for a wait to last
// some seconds, in which later ones could overtake it.
func (a *actor) queue(ctx context.Context) {
	for sleep(ctx, between(a.rng, 0, 300*time.Millisecond)) {
		w := wish{Event: history.Event{Op: history.OpDo, Grant: history.Grant{Holder: a.newID()}, Names: a.names[:1]}}
		w.timeout, w.hold = 12*time.Second, between(a.rng, 100*time.Millisecond, 900*time.Millisecond)
		switch c := a.client.Load(); a.rng.IntN(8) {
		case 0:
			w.Op, w.Names = history.OpDoAll, a.names
			a.do(c, w)
		case 1:
			w.Names = a.names[1:]
			a.do(c, w)
		case 2, 3, 4:
			a.do(c, w)
		default:
			w.Op = history.OpAcquire
			if lock := a.acquire(c, w); lock != nil {
				a.holdFor(c, lock, pause{length: w.hold})
			}
		}
	}
}

// A wish is an acquisition to be made: its Call event, and how long it may take.
type wish struct {
	history.Event
	timeout time.Duration
	hold    time.Duration // how long its work lasts, or 0 to draw that
	after   time.Duration // how long after the others it is made, if several go together
}

// wish draws some names, which may repeat, and options.
func (a *actor) wish(op history.Op, names int) wish {
	w := wish{Event: history.Event{Op: op, Grant: history.Grant{Holder: sharedHolder}}, timeout: a.timeout()}
	for range names {
		w.Names = append(w.Names, a.pickName())
	}
	if a.rng.IntN(3) > 0 {
		w.Grant.Holder = a.newID()
	}
	if a.rng.IntN(3) == 0 {
		w.Note = "for " + a.newID()
	}
	if a.rng.IntN(5) == 0 { // so that a Client has several leases
		w.TTL = []time.Duration{2 * time.Second, a.cfg.TTL + time.Second}[a.rng.IntN(2)]
	}
	if a.rng.IntN(12) == 0 {
		w.MinHold = between(a.rng, 100*time.Millisecond, 1500*time.Millisecond)
		if a.cfg.Simulated && a.rng.IntN(3) == 0 {
			w.MinHold = between(a.rng, a.cfg.TTL/2, 2*a.cfg.TTL)
		}
	}
	if op != history.OpTryAcquire && a.rng.IntN(4) == 0 {
		w.MaxWait = new(max(0, between(a.rng, -300*time.Millisecond, time.Second)))
	}
	return w
}

func (w wish) options() []etcdlock.Option {
	var opts []etcdlock.Option
	if w.Grant.Holder != sharedHolder {
		opts = append(opts, etcdlock.WithHolder(w.Grant.Holder))
	}
	if w.Note != "" {
		opts = append(opts, etcdlock.WithNote(w.Note))
	}
	if w.TTL > 0 {
		opts = append(opts, etcdlock.WithTTL(w.TTL))
	}
	if w.MinHold > 0 {
		opts = append(opts, etcdlock.WithMinHold(w.MinHold))
	}
	if w.MaxWait != nil {
		opts = append(opts, etcdlock.WithMaxWait(*w.MaxWait))
	}
	return opts
}

// timeout returns how long a call may take. One in six is so short that it often ends with a request in flight.
func (a *actor) timeout() time.Duration {
	if a.rng.IntN(6) == 0 {
		return 200 * time.Microsecond << a.rng.IntN(8)
	}
	return between(a.rng, 200*time.Millisecond, 7*time.Second)
}

func (a *actor) context() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), a.timeout())
}

func (a *actor) pickName() string { return a.names[a.rng.IntN(len(a.names))] }
