package batch

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/etcdlock/etcdlock/internal/hedge"
)

// A batch belongs to no one caller, and is cancelled when its last caller has left.
type batch[Q, A any] struct {
	requests []*request[Q, A]
	waiting  int // guarded by the Batcher's mutex
	ctx      context.Context
	cancel   context.CancelFunc
}

// dequeue takes a batch of at most size room from the front of a queue. A request that is larger than room goes alone.
// It returns nil if no request there is still wanted. The caller holds b.mu.
func (b *Batcher[Q, A]) dequeue(queue *[]*request[Q, A], room int) *batch[Q, A] {
	next := &batch[Q, A]{}
	for ; len(*queue) > 0; (*queue)[0], *queue = nil, (*queue)[1:] {
		r := (*queue)[0]
		if !r.wanted() {
			continue
		}
		if room -= b.size(r); room < 0 && len(next.requests) > 0 {
			break
		}
		next.requests, r.batch = append(next.requests, r), next
	}
	values := context.Background()
	switch next.waiting = len(next.requests); {
	case next.waiting == 0:
		return nil
	case next.requests[0].call == next.requests[next.waiting-1].call: // Only one call: keep its trace.
		values = context.WithoutCancel(next.requests[0].call.ctx)
	}
	next.ctx, next.cancel = context.WithCancel(values)
	return next
}

// deliver sends the requests as one hedged request, and settles each. It calls the function again before every attempt
// except the first.
func (b *Batcher[Q, A]) deliver(ctx context.Context, requests []*request[Q, A], again func()) {
	var attempts atomic.Int32
	newest := slices.MaxFunc(requests, func(x, y *request[Q, A]) int { return x.call.began.Compare(y.call.began) })
	_, err := hedge.Do(ctx, b.Hedger, newest.call.began, func(ctx context.Context) (struct{}, error) {
		if attempts.Add(1) > 1 {
			again()
		}
		return struct{}{}, b.attempt(ctx, requests)
	})
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(requests) > 1 && b.split(requests, err) {
		return
	}
	for _, r := range requests {
		if !r.settled && r.err != nil && err != nil {
			r.err = err
		}
		r.settle()
	}
}

// split sends a batch again in parts, if that can mend its error. One dead lease or denied key fails a whole batch, and
// then each request goes alone: halving would take fewer requests, but more round trips than a slow link has time for.
// The caller holds b.mu.
func (b *Batcher[Q, A]) split(requests []*request[Q, A], err error) bool {
	size := 0
	for _, r := range requests {
		size += b.size(r)
	}
	room := max(size/2, 1)
	switch {
	case hedge.TooLarge(err):
		b.limit, b.limitedAt = min(b.maxSize(), room), time.Now()
	case hedge.Rejected(err) && !errors.Is(err, hedge.ErrUnavailable):
		room = 1
	default:
		return false
	}
	for rest := slices.Clone(requests); len(rest) > 0; {
		if part := b.dequeue(&rest, room); part != nil {
			b.Hedger.Tasks.Go(func() { b.deliver(part.ctx, part.requests, func() {}) })
		}
	}
	return true
}

// attempt sends the requests that are still wanted, and settles those whose answers are conclusive.
func (b *Batcher[Q, A]) attempt(ctx context.Context, requests []*request[Q, A]) error {
	carried, queries := make([]*request[Q, A], 0, len(requests)), make([]Q, 0, len(requests))
	b.mu.Lock()
	for _, r := range requests {
		if r.wanted() {
			carried, queries = append(carried, r), append(queries, r.query)
			r.unanswered++
		}
	}
	b.mu.Unlock()
	if len(carried) == 0 { // Another attempt has just settled them, or their callers are leaving.
		return hedge.ErrNoAnswer
	}

	answers, err := b.Send(ctx, queries)
	b.mu.Lock()
	defer b.mu.Unlock()
	if err != nil {
		if hedge.Rejected(err) {
			for _, r := range carried {
				r.unanswered--
			}
		}
		return err
	}
	for i, r := range carried {
		missed := b.Missed != nil && b.Missed(answers[i])
		if r.settled && !missed { // The caller got another attempt's answer, so this attempt's effect stays unknown.
			continue
		}
		if r.unanswered--; r.settled {
			continue
		}
		if r.answer, r.err = answers[i], nil; missed && r.unanswered > 0 {
			err = hedge.ErrInconclusive
		} else {
			r.settle()
		}
	}
	return err
}

// settle makes the request's answer final. The caller holds the Batcher's mutex.
func (r *request[Q, A]) settle() {
	if r.settled {
		return
	}
	r.settled = true
	if r.call.unsettled--; r.call.unsettled == 0 {
		close(r.call.done)
	}
}
