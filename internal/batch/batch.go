// Package batch sends the requests of one kind that are waiting at the same moment as one hedged request.
//
// A batch is never delayed to collect more requests. While callers come one by one, each request goes at once. When
// they come faster than the in-flight slots are freed, they queue, and go together.
package batch

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// MaxSize is how many nested transactions of two compares fit under etcd's default --max-txn-ops of 128.
	MaxSize = 126
	// maxSlots bounds the in-flight slots, of which a Batcher gets more when its batches have to be small.
	maxSlots = 64
	// limitLasts is how long batches stay small after a batch was refused as too large.
	limitLasts = time.Minute
)

// A Batcher batches requests of type Q, whose answers have type A. Set its exported fields before its first use.
type Batcher[Q, A any] struct {
	Hedger *hedge.Hedger
	// Send makes one attempt, and returns an answer for each request.
	Send func(context.Context, []Q) ([]A, error)
	// Slots is how many batches may be in flight at once.
	Slots int
	// Worth is how many requests must be queued to start a batch while another is in flight. Fewer requests wait for that
	// batch to finish.
	Worth int
	// With HoldBack, a slow batch keeps its slot until it is hedged, which happens only when etcd is answering other
	// requests. So while etcd is slow for everyone, new requests stay in the queue, where they cost etcd nothing and are
	// known not to have been applied. Reads must not hold back: on a slow link, renewals would queue until their locks end.
	HoldBack bool
	// Size, if set, says how much of [MaxSize] a request takes. Otherwise each takes 1.
	Size func(Q) int
	// Missed, if set, reports that an attempt changed nothing, perhaps because another attempt had.
	Missed func(A) bool

	mu        sync.Mutex
	queue     []*request[Q, A]
	taken     []*time.Time // when each slot in use was taken, oldest first
	dequeuing bool         // the newest batch has yet to take its requests
	crowded   bool         // the latest batch had several requests, so the next caller is unlikely to be alone
	limit     int          // the largest size, if it was lowered
	limitedAt time.Time
}

// A call is what one caller's requests share.
type call struct {
	ctx       context.Context
	ended     <-chan struct{} // ctx.Done, asked for once, since a context's methods may take mutexes of their own
	began     time.Time
	unsettled int           // guarded by the Batcher's mutex
	done      chan struct{} // closed when all are settled
}

// A request is one query and its answer. The Batcher's mutex guards all its fields except the first two.
type request[Q, A any] struct {
	call  *call
	query Q

	answer     A
	err        error // ErrNoAnswer until there is one
	settled    bool  // answer and err are final
	unanswered int   // attempts that carried it, and that etcd may have applied or may yet
	batch      *batch[Q, A]
}

// Do makes one request, for a caller that has been waiting since began. If unknown is true, etcd may have applied, or
// may still apply, an attempt other than the one that was answered. No attempt starts after Do has returned.
func (b *Batcher[Q, A]) Do(ctx context.Context, began time.Time, query Q) (answer A, unknown bool, err error) {
	requests, unknown := b.run(ctx, began, query)
	return requests[0].answer, unknown, requests[0].err
}

// DoAll makes one or more requests, and returns the answers in order, or the first error.
func (b *Batcher[Q, A]) DoAll(ctx context.Context, queries ...Q) ([]A, error) {
	requests, _ := b.run(ctx, time.Now(), queries...)
	answers := make([]A, len(requests))
	for i := range requests {
		if err := requests[i].err; err != nil {
			return nil, err
		}
		answers[i] = requests[i].answer
	}
	return answers, nil
}

// run returns a settled request for each query. A lone request goes on the caller's goroutine if nothing is in its way.
func (b *Batcher[Q, A]) run(ctx context.Context, began time.Time, queries ...Q) (_ []request[Q, A], unknown bool) {
	c := &call{ctx: ctx, ended: ctx.Done(), began: began, unsettled: len(queries), done: make(chan struct{})}
	requests := make([]request[Q, A], len(queries))
	for i, query := range queries {
		requests[i] = request[Q, A]{call: c, query: query, err: hedge.ErrNoAnswer}
	}
	if ctx.Err() != nil {
		return requests, false
	}

	b.mu.Lock()
	slow := len(b.taken) > 0 && time.Since(*b.taken[0]) >= b.Hedger.Delay
	if len(requests) == 1 && len(b.queue) == 0 && !b.crowded && !slow && len(b.taken) < b.Slots {
		free := b.takeSlot()
		b.mu.Unlock()
		b.deliver(ctx, []*request[Q, A]{&requests[0]}, free)
		free()
	} else {
		for i := range requests {
			b.queue = append(b.queue, &requests[i])
		}
		b.launch()
		b.mu.Unlock()
		b.await(c)
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	for i := range requests {
		requests[i].leave()
		unknown = unknown || requests[i].unanswered > 0
	}
	return requests, unknown
}

// await returns when the call is settled, its context has ended, or etcd has been silent for too long.
func (b *Batcher[Q, A]) await(c *call) {
	for c.ctx.Err() == nil {
		if left := hedge.Timeout - b.Hedger.Silence(c.began); left <= 0 || task.Await(c.ctx, c.done, left) {
			return
		}
	}
}

// The caller of each of the following holds b.mu.

// leave withdraws a request whose caller is returning.
func (r *request[Q, A]) leave() {
	r.settle()
	if r.batch != nil {
		if r.batch.waiting--; r.batch.waiting == 0 {
			r.batch.cancel()
		}
	}
}

func (r *request[Q, A]) wanted() bool {
	select {
	case <-r.call.ended:
		return false
	default:
		return !r.settled
	}
}

// launch starts a batch if a slot is free and worth using.
func (b *Batcher[Q, A]) launch() {
	limit := b.maxSize()
	if b.dequeuing || len(b.queue) == 0 || len(b.taken) >= min(b.Slots*MaxSize/limit, maxSlots) ||
		len(b.taken) > 0 && len(b.queue) < min(limit, b.Worth) {
		return
	}
	b.dequeuing = true
	free := b.takeSlot()
	b.Hedger.Tasks.Go(func() {
		defer free()
		runtime.Gosched() // Let all the callers that one reply has just woken queue up, so that they share this batch.
		b.mu.Lock()
		next := b.dequeue(&b.queue, b.maxSize())
		b.dequeuing, b.crowded = false, next != nil && len(next.requests) > 1
		b.launch()
		b.mu.Unlock()
		if next != nil {
			b.deliver(next.ctx, next.requests, free)
		}
	})
}

// takeSlot returns the function that frees the slot. That function takes b.mu itself, and may be called again.
func (b *Batcher[Q, A]) takeSlot() (free func()) {
	slot := new(time.Now())
	b.taken = append(b.taken, slot)
	remove := func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.taken = slices.DeleteFunc(b.taken, func(other *time.Time) bool { return other == slot })
		b.launch()
	}
	if b.HoldBack {
		return remove
	}
	slow := time.AfterFunc(b.Hedger.Delay, remove)
	return func() {
		slow.Stop()
		remove()
	}
}

func (b *Batcher[Q, A]) maxSize() int {
	if time.Since(b.limitedAt) > limitLasts {
		return MaxSize
	}
	return b.limit
}

func (b *Batcher[Q, A]) size(r *request[Q, A]) int {
	if b.Size == nil {
		return 1
	}
	return b.Size(r.query)
}
