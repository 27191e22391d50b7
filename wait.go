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
	// errSilent is an outage that a queue has seen, unlike hedge.ErrNoAnswer, which a caller also gets by leaving early.
	errSilent = fmt.Errorf("%w: it has stopped answering", ErrUnavailable)
	// errQueued is the outcome for those behind a DoAny that was granted, since other names may well be free.
	errQueued = errors.New("earlier callers were still being served")
)

// stillWaiting reports whether a wait ended with others in its way.
func stillWaiting(err error) bool { return errors.Is(err, ErrHeld) || errors.Is(err, errQueued) }

func (c *Client) waitCounted(ctx context.Context, cl *claim) (*Lock, error) {
	c.count(func(s *Stats) { s.Waiting++ })
	lock, err := c.wait(ctx, cl)
	gaveUp := (stillWaiting(err) || errors.Is(err, ErrUnavailable)) && c.life.Err() == nil
	c.count(func(s *Stats) {
		s.Waiting--
		if gaveUp {
			s.GaveUp++
		}
	})
	return lock, err
}

// wait waits for the lock in its queue. If ctx or the claim's time ends first, it returns the latest outcome.
func (c *Client) wait(ctx context.Context, cl *claim) (*Lock, error) {
	waiting := ctx
	if cl.maxWait != nil {
		var stop context.CancelFunc
		waiting, stop = context.WithDeadline(ctx, cl.began.Add(*cl.maxWait))
		defer stop()
	}
	q := c.queues.Join(cl.records, cl.anyOne)
	defer q.Leave()
	if q.Lead(waiting) {
		defer q.Yield()
		if lock, err := c.lead(ctx, waiting, cl, q); lock != nil || err != nil {
			return lock, err
		}
	}
	outage, err := latestOutcome(q)
	switch {
	case cl.asked.IsZero() && ctx.Err() == nil && !outage: // WithMaxWait ran out before its turn.
		ctx, cancel := cl.requestContext(ctx)
		defer cancel()
		return c.ask(ctx, cl, true)
	case !cl.asked.IsZero() && errors.Is(err, errQueued): // It had its turn.
		return nil, hedge.ErrNoAnswer
	}
	return nil, err
}

// lead asks for the lock as the head of its queue, whenever the retry schedule says. If waiting ends first, it returns
// neither a lock nor an error.
func (c *Client) lead(ctx, waiting context.Context, cl *claim, q *waitq.Queue) (*Lock, error) {
	askBy, _ := waiting.Deadline() // The first request is never put off past the deadline.
	for {
		readFirst, ok := q.Await(waiting, askBy, 2*c.store.Hedger.Delay)
		if !ok {
			return nil, nil
		}
		askBy, cl.queue = time.Time{}, q
		sent := time.Now()
		request, cancel := cl.requestContext(ctx)
		lock, err := c.ask(request, cl, readFirst)
		cutShort := request.Err() != nil
		cancel()
		switch {
		case err == nil && cl.anyOne:
			q.Granted(sent, int64(lock.token), errQueued)
			return lock, nil
		case err == nil: // The callers behind this one now wait for it as they would for any rival.
			q.Granted(sent, int64(lock.token), c.heldError(lock.Grant()))
			return lock, nil
		case errors.Is(err, ErrHeld):
			q.Refused(sent, cl.obstacle, err)
		case !errors.Is(err, ErrUnavailable):
			q.Failed()
			return nil, err
		case cutShort: // That says nothing about etcd.
			return nil, nil
		case errors.Is(err, hedge.ErrNoAnswer):
			q.Unavailable(errSilent)
		default:
			q.Unavailable(err)
		}
	}
}

// requestContext bounds a request that is about to be sent by the claim's WithMaxWait.
func (cl *claim) requestContext(ctx context.Context) (context.Context, context.CancelFunc) {
	if cl.asked.IsZero() {
		cl.asked = time.Now()
	}
	if cl.maxWait == nil {
		return ctx, func() {}
	}
	return context.WithDeadline(ctx, cl.asked.Add(max(*cl.maxWait-cl.asked.Sub(cl.began), answerWait)))
}

// latestOutcome is the queue's latest word on the lock, and whether that is an outage which it has seen. An old refusal
// does not stand once etcd has stopped answering.
func latestOutcome(q *waitq.Queue) (outage bool, _ error) {
	overdue, latest := q.Outcome()
	held, refused := errors.AsType[*HeldError](latest)
	switch {
	case errors.Is(latest, ErrUnavailable):
		return true, latest
	case overdue:
		return true, errSilent
	case refused:
		return false, new(*held) // Each caller gets its own.
	case latest != nil:
		return false, latest
	default:
		return false, hedge.ErrNoAnswer
	}
}
