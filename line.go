package etcdlock

import (
	"errors"
	"fmt"
	"sync"
	"time"
)

// errSilent is an outage that a line has seen, unlike errNoAnswer, which a caller also gets by leaving early.
var errSilent = fmt.Errorf("%w: it has stopped answering", ErrUnavailable)

// A line is the callers of one Client that wait for one name. Only its head talks to etcd.
type line struct {
	head    chan struct{} // full while the line has a head; a channel serves its senders in order
	waiters int           // guarded by the Client's mutex
	pace    *pace
	unwatch func() // set by the first head to need a watch

	mu      sync.Mutex
	latest  error         // held, unavailable, or nil if nothing is known
	overdue time.Time     // when the head's request, if it has one under way, starts to look like an outage
	took    time.Duration // how long the latest answer took
}

func (c *Client) joinLine(name string) *line {
	c.mu.Lock()
	defer c.mu.Unlock()
	ln := c.lines[name]
	if ln == nil {
		ln = &line{head: make(chan struct{}, 1), pace: newPace()}
		c.lines[name] = ln
	}
	ln.waiters++
	return ln
}

func (c *Client) leaveLine(name string, ln *line) {
	c.mu.Lock()
	ln.waiters--
	last := ln.waiters == 0
	if last {
		delete(c.lines, name)
	}
	c.mu.Unlock()
	if last && ln.unwatch != nil {
		ln.unwatch()
	}
}

// tellLine tells a name's line, and any caller that comes straight back, of this Client's own release. They give way
// for a few round trips, or they would beat the waiters of other Clients nearly every time. A lock that is held for
// less than firstRetry is free often enough without that.
func (c *Client) tellLine(name string, held, roundTrip time.Duration) {
	if held < firstRetry {
		c.mu.Lock()
		defer c.mu.Unlock()
		if ln := c.lines[name]; ln != nil {
			ln.pace.askIn(0)
		}
		return
	}
	ln, moment := c.joinLine(name), min(3*roundTrip, held/4, firstPoll/2)
	ln.pace.askIn(moment)
	time.AfterFunc(moment, func() { c.leaveLine(name, ln) })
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

func (ln *line) answered(began time.Time, outcome error) {
	if errors.Is(outcome, errNoAnswer) {
		outcome = errSilent
	}
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.latest, ln.overdue, ln.took = outcome, time.Time{}, time.Since(began)
}

// outcome is the latest word on the lock. An old refusal does not stand for it once etcd has stopped answering.
func (ln *line) outcome() error {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	held, refused := errors.AsType[*HeldError](ln.latest)
	switch {
	case ln.latest != nil && !refused:
		return ln.latest
	case !ln.overdue.IsZero() && time.Now().After(ln.overdue):
		return errSilent
	case refused:
		return new(*held) // Each caller gets its own.
	default:
		return errNoAnswer
	}
}
