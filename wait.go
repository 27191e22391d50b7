package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/waitq"
)

// answerWait is how long etcd has to answer a call's first request, however little of WithMaxWait is left.
const answerWait = time.Second

var (
	// errSilent means that a queue's head has seen etcd stop answering. hedge.ErrNoAnswer does not prove that, because a
	// caller whose context ends early gets it too.
	errSilent = fmt.Errorf("%w: it has stopped answering", ErrUnavailable)
	// errQueued is the outcome for the callers queued behind a DoAny that was granted. It is no refusal, since other names
	// may well be free.
	errQueued = errors.New("earlier callers were still being served")
	// errBehind is the outcome when a name is free, and is left to its runner-up.
	errBehind = fmt.Errorf("%w, of another client", errQueued)
)

// stillWaiting reports whether err only means that a holder or an earlier waiter was in the way.
func stillWaiting(err error) bool { return errors.Is(err, ErrHeld) || errors.Is(err, errQueued) }

// wait waits for the lock in its queue. If ctx or the request's time ends first, it returns the latest outcome.
func (c *Client) wait(ctx context.Context, req *acquireRequest) (_ *Lock, err error) {
	c.count(func(s *Stats) { s.Waiting++ })
	defer c.count(func(s *Stats) {
		s.Waiting--
		if (stillWaiting(err) || errors.Is(err, ErrUnavailable)) && c.life.Err() == nil {
			s.GaveUp++
		}
	})
	waiting := ctx
	if req.maxWait != nil {
		var stop context.CancelFunc
		waiting, stop = context.WithDeadline(ctx, req.began.Add(*req.maxWait))
		defer stop()
	}
	q, behind := c.queues.Join(req.records, req.anyOne)
	defer q.Leave()
	deadline, _ := waiting.Deadline()
	if seen := c.store.Cluster.Revision(); c.awaitLead(waiting, q, behind) {
		defer q.Yield()
		req.wait = q.NewWait(req.began, deadline, seen)
		h := head{client: c, req: req, queue: q}
		if lock, err := h.lead(ctx, waiting); lock != nil || err != nil {
			return lock, err
		}
		req.wait = nil
	}

	latest := c.latestOutcome(q)
	switch held, refused := errors.AsType[*HeldError](latest); {
	case errors.Is(latest, ErrUnavailable):
		return nil, latest
	case ctx.Err() == nil && (req.asked.IsZero() || errors.Is(latest, errBehind)): // Ask once, ignoring hints.
		req.asked = time.Time{}
		request, cancel := req.bound(ctx)
		defer cancel()
		lock, err := c.ask(request, req, true, nil)
		if errors.Is(err, ErrHeld) {
			<-waiting.Done()
		}
		return lock, err
	case refused:
		return nil, new(*held) // Each caller gets its own.
	case errors.Is(latest, errBehind): // The name is going to an earlier waiter, which callers see as ErrHeld.
		return nil, c.heldError(Grant{Name: req.names[0]})
	case errors.Is(latest, errQueued) && req.asked.IsZero():
		return nil, latest
	default: // Nothing is known, or the call asked and got no answer.
		return nil, hedge.ErrNoAnswer
	}
}

// awaitLead reports whether the caller became the head of its queue in time. If the head is leaving a free name to a
// runner-up, or is pausing, awaitLead returns a little before the deadline, so that the caller can still ask etcd itself: no
// call may fail on a free name.
func (c *Client) awaitLead(ctx context.Context, q *waitq.Queue, behind bool) bool {
	if deadline, ok := ctx.Deadline(); ok && behind {
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer cancel()
		at, _ := q.LastCall(deadline)
		defer time.AfterFunc(time.Until(at), func() {
			_, asleep := q.LastCall(deadline)
			if latest := c.latestOutcome(q); errors.Is(latest, errBehind) || asleep && !errors.Is(latest, ErrUnavailable) {
				cancel()
			}
		}).Stop()
	}
	return q.Lead(ctx)
}

// bound returns the context for the next request. It ends when WithMaxWait does, but no sooner than answerWait after
// the call's first request.
func (req *acquireRequest) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	if req.asked.IsZero() {
		req.asked = time.Now()
	}
	if req.maxWait == nil {
		return ctx, func() {}
	}
	return context.WithDeadline(ctx, req.asked.Add(max(*req.maxWait-req.asked.Sub(req.began), answerWait)))
}

// latestOutcome returns the outcome of the queue's latest request, or nil if there is none. Once etcd has stopped answering,
// it returns the outage in place of an older refusal.
func (c *Client) latestOutcome(q *waitq.Queue) error {
	overdue, latest := q.Outcome(2 * c.store.Hedger.Delay)
	if overdue && !errors.Is(latest, ErrUnavailable) {
		return errSilent
	}
	return latest
}
