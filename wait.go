package etcdlock

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"
)

const (
	// A waiter asks again after a pause between these while the grant in its way is new.
	firstRetry, slowestRetry = 5 * time.Millisecond, 20 * time.Millisecond
	// And between these in an outage, or in case its watch is silent.
	firstPoll, slowestPoll = 100 * time.Millisecond, 600 * time.Millisecond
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
	w := &waiter{
		client: c, claim: cl, retries: newBackoff(firstRetry, slowestRetry), polls: newBackoff(firstPoll, slowestPoll),
	}
	defer w.stop()
	if held, ok := errors.AsType[*HeldError](ln.outcome()); ok { // Usually by the head before us.
		w.awaitRelease(ctx, int64(held.Token))
	}

	for ctx.Err() == nil {
		began := ln.asking(2 * c.patience())
		lock, err := c.try(ctx, cl)
		switch {
		case err == nil:
			ln.answered(began, c.heldError(lock.grant))
			return lock, nil
		case errors.Is(err, ErrHeld):
			ln.answered(began, err)
			w.refused(ctx, began)
		case !errors.Is(err, ErrUnavailable):
			ln.answered(began, nil)
			return nil, err
		case ctx.Err() == nil:
			ln.answered(began, err)
			sleep(ctx, w.polls.NextBackOff())
		}
	}
	return nil, ln.outcome()
}

// A waiter decides when the head of a line asks again.
type waiter struct {
	client         *Client
	claim          *claim
	retries, polls *backoff.ExponentialBackOff

	rival Token     // the grant in the way
	since time.Time // when it was first met

	unwatch  func()
	released atomic.Int64 // the revision of the latest release not yet acted on
	wake     chan struct{}
}

// refused pauses after the refusal of a request that was sent at a time.
//
// Only a grant that has stood for a moment is watched. On a hot lock every release would wake every Client, and each
// loser costs etcd a raft entry. Asking at random finds the lock free about as often, and costs much less.
func (w *waiter) refused(ctx context.Context, sent time.Time) {
	if w.rival != w.claim.refusedBy {
		w.rival, w.since = w.claim.refusedBy, sent
	}
	fresh := sent.Sub(w.since) < watchAfter
	if fresh {
		sleep(ctx, w.retries.NextBackOff())
	}
	if !fresh || w.unwatch != nil {
		w.awaitRelease(ctx, w.claim.refusedAt)
	}
}

// awaitRelease returns once there has been a release after a revision, or when it is time to ask without one.
func (w *waiter) awaitRelease(ctx context.Context, after int64) {
	if w.unwatch == nil {
		w.wake = make(chan struct{}, 1)
		w.unwatch = w.client.waiterWatches.subscribe(w.claim.name, after, w.note)
	}
	for poll := time.After(w.polls.NextBackOff()); w.released.Swap(0) <= after; {
		select {
		case <-w.wake:
		case <-poll:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (w *waiter) note(revision int64, _ bool) {
	w.released.Store(revision)
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

func (w *waiter) stop() {
	if w.unwatch != nil {
		w.unwatch()
	}
}
