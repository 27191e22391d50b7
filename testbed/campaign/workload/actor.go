package workload

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// An actor is one of the goroutines that share a worker's Client.
type actor struct {
	*Worker
	rng      *rand.Rand
	names    []string
	listed   bool
	finished history.Grant // the latest that it has tried to release
}

// run takes a turn on each tick. A worker's actors tick together, which gives the Client requests to combine.
func (a *actor) run(ctx context.Context, start time.Time) {
	const tick = 500 * time.Millisecond
	for sleep(ctx, tick-time.Since(start)%tick) {
		client := a.client.Load()
		switch n := a.rng.IntN(20); {
		case n < 4:
			a.hold(a.try(client, a.patience()))
		case n < 6: // The first leaves a spare lease, so the second gives up on its grant, with the third on its heels.
			a.hold(a.try(client, a.patience()))
			a.hold(a.try(client, between(a.rng, 300*time.Microsecond, 3*time.Millisecond)))
			a.hold(a.try(client, a.patience()))
		case n < 9:
			a.hold(a.acquire(history.OpAcquire, client.Acquire, a.patience()))
		case n < 12:
			a.do(client)
		case n < 14:
			a.detach(client, a.try(client, a.patience()))
		case n < 16:
			g, ok, err := a.resource.Take()
			if a.fine(err) && ok {
				a.holdGrant(client, g, time.Time{})
			}
		case n == 16 && (!a.listed || a.rng.IntN(4) == 0): // it reads every shard, so seldom after the first
			a.list(client)
		case n < 18:
			a.inspect(client)
		case a.finished.Token == 0:
		case n < 19: // by now the name may well have a new holder, with the same identity
			a.release(client, a.finished)
		default:
			a.renew(client, a.finished)
		}
	}
}

// stay holds one lock after another for several leases each. Only a lease that spans the whole of a leader's freeze is
// one that the leader can end early, and those of run are too short.
func (a *actor) stay(ctx context.Context) {
	for sleep(ctx, time.Second) {
		lock := a.acquire(history.OpAcquire, a.client.Load().Acquire, a.patience())
		if lock == nil {
			continue
		}
		held, cancel := context.WithCancel(lock.Context())
		stop := context.AfterFunc(ctx, cancel)
		a.holdFor(lock, pause{between(a.rng, 3*a.cfg.TTL, 9*a.cfg.TTL), held.Done()})
		stop()
		cancel()
	}
}

// patience returns how long a call may take. One in six is so short that it often ends with a request in flight.
func (a *actor) patience() time.Duration {
	if a.rng.IntN(6) == 0 {
		return 200 * time.Microsecond << a.rng.IntN(8)
	}
	return between(a.rng, 200*time.Millisecond, 7*time.Second)
}

func (a *actor) context() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), a.patience())
}

func (a *actor) pickName() string { return a.names[a.rng.IntN(len(a.names))] }

func (a *actor) wish() (history.Grant, []etcdlock.Option) {
	if a.rng.IntN(3) == 0 {
		return history.Grant{Name: a.pickName(), Holder: sharedHolder}, nil
	}
	g := history.Grant{Name: a.pickName(), Holder: a.newID()}
	return g, []etcdlock.Option{etcdlock.WithHolder(g.Holder)}
}

type acquireFunc func(context.Context, string, ...etcdlock.Option) (*etcdlock.Lock, error)

// acquire returns nil if it got no lock.
func (a *actor) acquire(op history.Op, f acquireFunc, patience time.Duration) *etcdlock.Lock {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	g, opts := a.wish()
	c := a.call(ctx, op, g)
	lock, err := f(ctx, g.Name, opts...)
	if err == nil {
		c.ret.Grant = history.Grant(lock.Grant())
	}
	c.end(err)
	return lock
}

func (a *actor) try(client *etcdlock.Client, patience time.Duration) *etcdlock.Lock {
	return a.acquire(history.OpTryAcquire, client.TryAcquire, patience)
}

func (a *actor) hold(lock *etcdlock.Lock) {
	if lock != nil {
		a.holdFor(lock, a.pause())
	}
}

func (a *actor) holdFor(lock *etcdlock.Lock, p pause) {
	g, lost := history.Grant(lock.Grant()), false
	a.update(g, p, func() {
		asked := a.log.Now()
		if lock.Err() != nil {
			lost = true
			return
		}
		if lost {
			a.bugf("%v is held again after its loss", g)
		}
		a.log.Add(history.Event{Kind: history.Belief, Grant: g, Start: asked, Until: a.log.TimeOf(lock.ValidUntil())})
	})
	a.releaseLock(lock)
}

func (a *actor) releaseLock(lock *etcdlock.Lock) {
	ctx, cancel := a.context()
	defer cancel()
	a.finished = history.Grant(lock.Grant())
	lost := errors.Is(lock.Err(), etcdlock.ErrLost)
	if a.call(ctx, history.OpRelease, a.finished).end(lock.Release(ctx)) && lost {
		a.bugf("Release kept quiet about the loss of %v", a.finished)
	}
}

func (a *actor) do(client *etcdlock.Client) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	giveUp := time.AfterFunc(a.patience(), cancel)
	g, opts := a.wish()
	c := a.call(ctx, history.OpDo, g)
	lost := false
	err := client.Do(ctx, g.Name, func(held context.Context, token etcdlock.Token) error {
		giveUp.Stop()
		g.Token = token
		c.ret.Grant = g
		c.end(nil)
		a.update(g, a.pause(), func() {
			if asked := a.log.Now(); (a.cfg.Steady == nil || a.cfg.Steady()) && held.Err() == nil {
				a.log.Add(history.Event{Kind: history.Belief, Grant: g, Start: asked})
			}
		})
		lost, a.finished = errors.Is(context.Cause(held), etcdlock.ErrLost), g
		c = a.call(ctx, history.OpDoEnd, g)
		return nil
	}, opts...)
	if c.end(err) && lost {
		a.bugf("Do kept quiet about the loss of %v", g)
	}
}

// detach hands half of its grants on, to whichever worker takes them.
func (a *actor) detach(client *etcdlock.Client, lock *etcdlock.Lock) {
	if lock == nil {
		return
	}
	g := history.Grant(lock.Grant())
	c := a.call(context.Background(), history.OpDetach, g)
	validUntil, err := lock.Detach()
	if !c.end(err) {
		a.releaseLock(lock)
		return
	}
	if a.rng.IntN(2) == 0 {
		taken, err := a.resource.Offer(g)
		if a.fine(err) && taken {
			return
		}
	}
	a.holdGrant(client, g, validUntil)
}

func (a *actor) holdGrant(client *etcdlock.Client, g history.Grant, validUntil time.Time) {
	a.update(g, a.pause(), func() {
		if time.Until(validUntil) < a.cfg.TTL*4/5 {
			if until, ok := a.renew(client, g); ok {
				validUntil = until
			}
		}
		if asked := a.log.Now(); time.Now().Before(validUntil) {
			a.log.Add(history.Event{
				Kind: history.Belief, Op: history.OpDetach, Grant: g, Start: asked, Until: a.log.TimeOf(validUntil),
			})
		}
	})
	a.finished = g
	a.release(client, g)
}

func (a *actor) renew(client *etcdlock.Client, g history.Grant) (validUntil time.Time, ok bool) {
	ctx, cancel := a.context()
	defer cancel()
	c := a.call(ctx, history.OpRenew, g)
	validUntil, err := client.Renew(ctx, etcdlock.Grant(g))
	return validUntil, c.end(err)
}

func (a *actor) release(client *etcdlock.Client, g history.Grant) {
	ctx, cancel := a.context()
	defer cancel()
	a.call(ctx, history.OpReleaseGrant, g).end(client.Release(ctx, etcdlock.Grant(g)))
}

func (a *actor) inspect(client *etcdlock.Client) {
	ctx, cancel := a.context()
	defer cancel()
	name := a.pickName()
	c := a.call(ctx, history.OpInspect, history.Grant{Name: name})
	record, err := client.Inspect(ctx, name)
	c.ret.Grant = history.Grant(record.Grant)
	c.end(err)
}

func (a *actor) list(client *etcdlock.Client) {
	ctx, cancel := a.context()
	defer cancel()
	c := a.call(ctx, history.OpList, history.Grant{})
	for g, err := range client.List(ctx) {
		if err != nil {
			c.end(err)
			return
		}
		c.ret.Listed = append(c.ret.Listed, history.Grant(g))
	}
	a.listed = c.end(nil)
}
