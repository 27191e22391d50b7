package etcdlock

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

const (
	// A waiter asks again after a pause between these, in case its watch is silent.
	firstPoll, slowestPoll = 100 * time.Millisecond, 600 * time.Millisecond
	// standBack is how much longer a waiter may ignore releases for each race that it has lost. Otherwise every release
	// of a hot lock would set off every Client, and each loser costs etcd a raft entry.
	standBack = 20 * time.Millisecond
)

// await waits for the lock in its line. If ctx ends first, it returns the line's latest outcome.
func (c *Client) await(ctx context.Context, cl *claim) (*Lock, error) {
	ln := c.joinLine(cl.name)
	defer c.leaveLine(cl.name, ln)
	select {
	case ln.head <- struct{}{}:
		defer func() { <-ln.head }()
	case <-ctx.Done():
		return nil, ln.outcome()
	}
	if held, ok := errors.AsType[*HeldError](ln.outcome()); ok { // Usually by the head before us.
		cl.refusedAt = int64(held.Token)
	}

	var releases *listener
	var lostRaces int
	polls := newBackoff(firstPoll, slowestPoll)
	for woken := false; ; {
		if cl.refusedAt > 0 {
			if releases == nil {
				releases = &listener{wake: make(chan struct{}, 1)}
				defer c.waiterWatches.subscribe(cl.name, cl.refusedAt, releases.note)()
			}
			var deaf time.Duration
			if woken {
				lostRaces++
				deaf = rand.N(min(time.Duration(lostRaces)*standBack, slowestPoll))
			}
			woken = releases.await(ctx, cl.refusedAt, deaf, polls.NextBackOff())
		}
		if ctx.Err() != nil {
			return nil, ln.outcome()
		}

		began := ln.asking(2 * c.patience())
		lock, err := c.try(ctx, cl)
		switch {
		case err == nil:
			ln.answered(began, c.heldError(lock.grant))
			return lock, nil
		case errors.Is(err, ErrHeld):
			ln.answered(began, err)
		case !errors.Is(err, ErrUnavailable):
			ln.answered(began, nil)
			return nil, err
		case ctx.Err() == nil:
			ln.answered(began, err)
			cl.refusedAt, woken = 0, false
			sleep(ctx, polls.NextBackOff())
		}
	}
}

// A listener hears of the releases of one name.
type listener struct {
	latest atomic.Int64 // the revision of the latest one not yet acted on
	wake   chan struct{}
}

func (l *listener) note(revision int64, _ bool) {
	l.latest.Store(revision)
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// await returns true at a release after a revision, and false when it is time to ask without one. It ignores releases
// while it is deaf. On a hot lock the next is then about to come, and if it does not, the lock may be free.
func (l *listener) await(ctx context.Context, after int64, deaf, limit time.Duration) bool {
	if deaf > 0 && sleep(ctx, deaf) && l.latest.Swap(0) > after {
		limit = standBack
	}
	for timer := time.After(limit); l.latest.Swap(0) <= after; {
		select {
		case <-l.wake:
		case <-timer:
			return false
		case <-ctx.Done():
			return false
		}
	}
	return true
}
