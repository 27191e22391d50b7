package etcdlock

import (
	"context"
	"errors"
	"sync"
	"time"
)

const (
	// A waiter asks again after a pause between these, in case its watch is silent.
	firstPoll, slowestPoll = 100 * time.Millisecond, 600 * time.Millisecond
	// standBack is how long, on average, a waiter ignores releases after it has lost the race for one. Otherwise each
	// release of a hot lock would wake every Client, and each loser costs etcd a raft entry.
	standBack = 30 * time.Millisecond
)

// A line is the callers of one Client that wait for one name. Only its head talks to etcd.
type line struct {
	head    chan struct{} // full while the line has a head; a channel serves its senders in order
	waiters int           // guarded by the Client's mutex

	mu      sync.Mutex
	held    *HeldError // the latest outcome, unless failure is set
	failure error
	overdue time.Time     // when the head's request, if it has one under way, starts to look like an outage
	took    time.Duration // how long the latest answer took
}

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
	polls := newBackoff(firstPoll, slowestPoll)
	for woken := false; ; {
		if cl.refusedAt > 0 {
			woken = c.awaitRelease(ctx, cl, polls.NextBackOff())
		}
		if ctx.Err() != nil {
			return nil, ln.outcome()
		}

		began := ln.asking(2 * c.patience())
		lock, err := c.try(ctx, cl)
		switch {
		case err == nil:
			ln.answered(began, c.heldError(lock.grant), nil)
			return lock, nil
		case errors.Is(err, ErrHeld):
			held, _ := errors.AsType[*HeldError](err)
			ln.answered(began, held, nil)
			if woken {
				sleep(ctx, jitter(standBack))
			}
		case !errors.Is(err, ErrUnavailable):
			ln.answered(began, nil, errNoAnswer)
			return nil, err
		case ctx.Err() == nil:
			ln.answered(began, nil, err)
			cl.refusedAt, woken = 0, false
			sleep(ctx, polls.NextBackOff())
		}
	}
}

// awaitRelease returns when the record that refused the claim may be gone, which it reports, or after limit.
func (c *Client) awaitRelease(ctx context.Context, cl *claim, limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	woken, wake := context.WithCancel(context.Background())
	defer wake()
	defer c.watches.subscribe(cl.name, cl.refusedAt, func(bool) { wake() })()
	select {
	case <-woken.Done():
		return true
	case <-ctx.Done():
		return false
	}
}

func (c *Client) joinLine(name string) *line {
	c.mu.Lock()
	defer c.mu.Unlock()
	ln := c.lines[name]
	if ln == nil {
		ln = &line{head: make(chan struct{}, 1), failure: errNoAnswer}
		c.lines[name] = ln
	}
	ln.waiters++
	return ln
}

func (c *Client) leaveLine(name string, ln *line) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ln.waiters--; ln.waiters == 0 {
		delete(c.lines, name)
	}
}

// asking notes the start of a request, and returns the time. A request that its caller gave up on stays noted, so
// that heads with short contexts cannot hide an outage from the line.
func (ln *line) asking(slack time.Duration) time.Time {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	now := time.Now()
	if ln.overdue.IsZero() {
		ln.overdue = now.Add(ln.took + slack)
	}
	return now
}

func (ln *line) answered(began time.Time, held *HeldError, failure error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.held, ln.failure, ln.overdue, ln.took = held, failure, time.Time{}, time.Since(began)
}

// outcome is the latest word on the lock. An old refusal does not stand for it once etcd has stopped answering.
func (ln *line) outcome() error {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	switch {
	case ln.failure != nil:
		return ln.failure
	case !ln.overdue.IsZero() && time.Now().After(ln.overdue):
		return errNoAnswer
	default:
		return new(*ln.held)
	}
}
