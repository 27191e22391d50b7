package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/waitq"
)

// answerWait is how long etcd has to answer, however short the wait that was asked for.
const answerWait = time.Second

// errSilent is an outage that a queue has seen, unlike hedge.ErrNoAnswer, which a caller also gets by leaving early.
var errSilent = fmt.Errorf("%w: it has stopped answering", ErrUnavailable)

// await waits for the lock in its queue. If ctx or the claim's time ends first, it returns the latest outcome.
func (c *Client) await(ctx context.Context, cl *claim) (lock *Lock, err error) {
	c.count(func(s *Stats) { s.Waiting++ })
	defer c.count(func(s *Stats) {
		if s.Waiting--; (errors.Is(err, ErrHeld) || errors.Is(err, ErrUnavailable)) && c.life.Err() == nil {
			s.GaveUp++
		}
	})
	waiting, asking := ctx, ctx
	if cl.maxWait != nil {
		var stopWaiting, stopAsking context.CancelFunc
		waiting, stopWaiting = context.WithTimeout(ctx, *cl.maxWait)
		defer stopWaiting()
		asking, stopAsking = context.WithTimeout(ctx, max(*cl.maxWait, answerWait))
		defer stopAsking()
	}

	q, asked := c.queues.Join(cl.records, cl.anyOne), false
	defer q.Leave()
	if q.Lead(waiting) {
		defer q.Yield()
		// The head's first request is never put off past its deadline.
		for deadline, _ := waiting.Deadline(); ; deadline = (time.Time{}) {
			look, ok := q.Await(waiting, deadline, 2*c.store.Hedger.Delay)
			if !ok {
				break
			}
			sent := time.Now()
			asked, cl.queue = true, q
			switch lock, err := c.ask(asking, cl, look); {
			case err == nil: // The callers behind this one now wait for it as they would for any rival.
				q.Granted(sent, int64(lock.token), c.heldError(lock.Grant()))
				return lock, nil
			case errors.Is(err, ErrHeld):
				q.Refused(sent, cl.way, err)
			case !errors.Is(err, ErrUnavailable):
				q.Failed()
				return nil, err
			case asking.Err() != nil:
			case errors.Is(err, hedge.ErrNoAnswer):
				q.Unavailable(errSilent)
			default:
				q.Unavailable(err)
			}
		}
	}
	if !asked && asking.Err() == nil {
		return c.ask(asking, cl, true)
	}
	return nil, outcome(q)
}

// outcome is the latest word on the lock. An old refusal does not stand for it once etcd has stopped answering.
func outcome(q *waitq.Queue) error {
	overdue, latest := q.Outcome()
	held, refused := errors.AsType[*HeldError](latest)
	switch {
	case latest != nil && !refused:
		return latest
	case overdue:
		return errSilent
	case refused:
		return new(*held) // Each caller gets its own.
	default:
		return hedge.ErrNoAnswer
	}
}
