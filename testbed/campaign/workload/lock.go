package workload

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// acquire returns nil if it got no lock.
func (a *actor) acquire(c *client, w wish) *etcdlock.Lock {
	ctx, cancel := context.WithTimeout(context.Background(), w.timeout)
	defer cancel()
	acquire := c.Acquire
	if w.Op == history.OpTryAcquire {
		acquire = c.TryAcquire
	}
	w.Until = a.log.Now().Add(w.timeout)
	call := a.begin(ctx, w.Event)
	lock, err := acquire(ctx, w.Names[0], w.options()...)
	if err == nil {
		call.ret.Grant = history.Grant(lock.Grant())
		c.granted.Add(1)
	}
	call.end(err)
	return lock
}

func (a *actor) hold(c *client, lock *etcdlock.Lock) {
	if lock != nil {
		a.holdFor(c, lock, a.pause())
	}
}

func (a *actor) holdFor(c *client, lock *etcdlock.Lock, p pause) {
	g, lost, since := history.Grant(lock.Grant()), false, time.Now()
	a.update(p, func() {
		asked, held, stats := a.log.Now(), time.Since(since), c.Stats()
		if lock.Err() != nil {
			lost = true
			return
		}
		if lost {
			a.bugf("%v is held again after its loss", g)
		}
		if stats.Held < 1 || stats.Leases < 1 || stats.LongestHold < held {
			a.bugf("%v had been held for %v, and Stats were %+v", g, held, stats)
		}
		a.log.Add(history.Event{Kind: history.Belief, Grant: g, Start: asked, Until: a.log.TimeOf(lock.ValidUntil())})
	}, g)
	if a.cfg.Simulated && a.rng.IntN(4) == 0 {
		a.judge(g, lock.Cmp())
	}
	if a.rng.IntN(6) == 0 { // This must keep no other lock on the lease alive.
		a.renew(c, g)
	}
	a.releaseLock(c, lock)
}

func (a *actor) releaseLock(c *client, lock *etcdlock.Lock) {
	ctx, cancel := a.context()
	defer cancel()
	a.finished = history.Grant(lock.Grant())
	lost := errors.Is(lock.Err(), etcdlock.ErrLost)
	if a.call(ctx, history.OpRelease, a.finished).end(lock.Release(ctx)) && lost {
		a.bugf("Release kept quiet about the loss of %v", a.finished)
	}
	c.events.released(a.finished)
}

// detach takes a lock and detaches it. It hands some of its grants on, to whichever worker takes them, and abandons a few.
func (a *actor) detach(c *client) {
	w := a.wish(history.OpTryAcquire, 1)
	w.MinHold = 0 // which rules Detach out
	lock := a.acquire(c, w)
	if lock == nil {
		return
	}
	if a.rng.IntN(3) == 0 { // Another call reads the record while it moves.
		rival, other := a.wish(history.OpTryAcquire, 1), &actor{Worker: a.Worker, rng: rand.New(rand.NewPCG(a.rng.Uint64(), 0))}
		rival.Names, rival.after = w.Names, 200*time.Microsecond<<a.rng.IntN(7)
		var asking sync.WaitGroup
		defer asking.Wait()
		asking.Go(func() { other.together(c, rival) })
	}
	ttl, began := cmp.Or(w.TTL, a.cfg.TTL), time.Now()
	call := a.call(context.Background(), history.OpDetach, history.Grant(lock.Grant()))
	validUntil, err := lock.Detach()
	g := history.Grant(lock.Grant())
	if err == nil {
		call.ret.Grant = g
	}
	if !call.end(err) {
		a.hold(c, lock) // It may still be held.
		return
	}
	if lasts := validUntil.Sub(began); lasts < ttl/10*9 {
		a.bugf("%v was detached for %v, and its TTL is %v", g, lasts, ttl)
	}
	switch n := a.rng.IntN(8); {
	case n == 0:
		return
	case n < 4:
		if taken, err := a.resource.Offer(g); a.fine(err) && taken {
			return
		}
	}
	a.holdGrant(c, g, ttl, validUntil)
}

func (a *actor) holdGrant(c *client, g history.Grant, ttl time.Duration, validUntil time.Time) {
	a.update(a.pause(), func() {
		if time.Until(validUntil) < ttl*4/5 {
			if until, ok := a.renew(c, g); ok {
				validUntil = until
			}
		}
		if asked := a.log.Now(); time.Now().Before(validUntil) {
			a.log.Add(history.Event{
				Kind: history.Belief, Op: history.OpDetach, Grant: g, Start: asked, Until: a.log.TimeOf(validUntil),
			})
		}
	}, g)
	a.finished = g
	a.release(c, g)
}

func (a *actor) renew(c *client, g history.Grant) (validUntil time.Time, ok bool) {
	ctx, cancel := a.context()
	defer cancel()
	call := a.call(ctx, history.OpRenew, g)
	validUntil, err := c.Renew(context.WithValue(ctx, renewKey{}, call.ret.ID), etcdlock.Grant(g))
	if err == nil {
		a.log.Add(history.Event{Kind: history.Extended, Grant: g, Start: call.at, Until: a.log.TimeOf(validUntil)})
	}
	return validUntil, call.end(err)
}

func (a *actor) release(c *client, g history.Grant) {
	ctx, cancel := a.context()
	defer cancel()
	a.call(ctx, history.OpReleaseGrant, g).end(c.Release(ctx, etcdlock.Grant(g)))
}
