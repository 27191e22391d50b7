package etcdlock

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// maxBatch is how many nested transactions of two compares fit under etcd's default --max-txn-ops of 128.
	maxBatch = 126
	// maxLanes is how many batches of one batcher may be under way at once, slow ones aside.
	maxLanes = 4
	// laneWorth is how many requests must be waiting to go beside a batch that is under way, rather than after it.
	laneWorth = 16
)

// A batcher sends the requests of one kind that are waiting as one request. It never waits for more: a lone request
// goes at once, and those that come while it is under way go together: when it is answered or turns out to be slow, or
// when there are laneWorth of them and a lane is free.
type batcher[Q, A any] struct {
	client *Client
	send   func(context.Context, []Q) ([]A, error) // one attempt, with an answer for each request
	missed func(A) bool                            // the attempt changed nothing, perhaps because another had

	mu       sync.Mutex
	queue    []*ticket[Q, A]
	lanes    int  // batches under way and not yet slow
	boarding bool // the newest of them has yet to take its tickets
	crowded  bool // the latest batch had several, so the next caller is likely to have company
	limit    int  // the largest batch; lowered if etcd refuses it
}

// A ticket is one caller's place in a batcher.
type ticket[Q, A any] struct {
	request Q
	began   int64         // by the Client's clock
	done    chan struct{} // closed when answer and err are set
	answer  A
	err     error

	// Guarded by the batcher's mutex.
	sent    int // attempts that carried the request, less those that were rejected or missed
	settled bool
	left    bool
	flight  *flight
}

// A flight is a batch under way. It belongs to no one caller, and is cancelled when the last has left.
type flight struct {
	callers int
	cancel  context.CancelFunc
}

func newBatcher[Q, A any](c *Client, send func(context.Context, []Q) ([]A, error)) *batcher[Q, A] {
	return &batcher[Q, A]{client: c, send: send, missed: func(A) bool { return false }, limit: maxBatch}
}

func (b *batcher[Q, A]) newTicket(request Q) *ticket[Q, A] {
	return &ticket[Q, A]{request: request, began: b.client.clock(), done: make(chan struct{})}
}

// do submits a request and waits for it.
func (b *batcher[Q, A]) do(ctx context.Context, request Q) (answer A, doubt bool, err error) {
	b.mu.Lock()
	if b.lanes > 0 || b.crowded {
		b.mu.Unlock()
		return b.wait(ctx, b.submit(request))
	}
	b.lanes++
	b.mu.Unlock()
	t := b.newTicket(request)
	b.goAlone(ctx, t, func() { answer, doubt, err = b.wait(ctx, t) })
	return answer, doubt, err
}

// goAlone makes a ticket's first attempt on the caller's goroutine, in a lane that the caller has taken: handing it to
// other goroutines adds a tenth to a lone call's time. If the attempt fails or is slow, the ticket joins the queue as
// well. Either way wait runs once, and its return ends the attempt.
func (b *batcher[Q, A]) goAlone(ctx context.Context, t *ticket[Q, A], wait func()) {
	first, cancel := context.WithCancel(clientv3.WithRequireLeader(context.Background()))
	defer context.AfterFunc(ctx, cancel)()
	waited := make(chan struct{})
	done := b.client.whenDoneOrSlow(func() {
		defer close(waited)
		defer cancel()
		b.mu.Lock()
		if !t.settled && ctx.Err() == nil {
			b.queue = slices.Insert(b.queue, 0, t)
		}
		b.mu.Unlock()
		b.vacateLane()
		wait()
	})
	defer func() { done(); <-waited }()
	batch := []*ticket[Q, A]{t}
	if answers, err := b.attempt(first, batch); b.client.noteAnswer(t.began, err) {
		b.settle(batch, answers, err)
	}
}

// submit queues a request. The caller must wait for the ticket.
func (b *batcher[Q, A]) submit(request Q) *ticket[Q, A] {
	t := b.newTicket(request)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queue = append(b.queue, t)
	b.launch()
	return t
}

// wait returns the ticket's answer. Doubt means that some attempt, other than the one answered, may have been applied
// or may be yet. No attempt starts after wait returns.
func (b *batcher[Q, A]) wait(ctx context.Context, t *ticket[Q, A]) (answer A, doubt bool, err error) {
	err = errNoAnswer
	select {
	case <-t.done:
		answer, err = t.answer, t.err
	case <-ctx.Done():
	}
	own := 0 // attempts in t.sent that the answer accounts for
	switch {
	case err != nil:
	case !b.missed(answer):
		own = 1
	default:
		// On a link that is only slow, the other attempts are answered within as long again. That time is counted in
		// steps, so that a pause of this process does not use it up with the answers waiting to be read.
		left, step := time.Duration(b.client.clock()-t.began)+b.client.patience(), b.client.patience()/10
		for left > 0 && b.unanswered(t) && sleep(ctx, step) {
			left -= step
		}
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	t.left = true
	if f := t.flight; f != nil {
		if f.callers--; f.callers == 0 {
			f.cancel()
		}
	}
	return answer, t.sent > own, err
}

func (b *batcher[Q, A]) unanswered(t *ticket[Q, A]) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return t.sent > 0
}

// launch starts a batch if a lane is free and worth using. The caller holds b.mu.
func (b *batcher[Q, A]) launch() {
	if b.boarding || len(b.queue) == 0 || b.lanes == maxLanes || b.lanes > 0 && len(b.queue) < min(b.limit, laneWorth) {
		return
	}
	b.boarding = true
	b.lanes++
	b.client.spawn(func() {
		defer b.client.whenDoneOrSlow(b.vacateLane)()
		runtime.Gosched() // Callers that one reply has just woken then go together, not the first of them alone.
		if ctx, batch := b.board(); len(batch) > 0 {
			b.deliver(ctx, batch)
		}
	})
}

// board takes a batch from the queue. Its context ends when the last of its callers has left.
func (b *batcher[Q, A]) board() (context.Context, []*ticket[Q, A]) {
	b.mu.Lock()
	defer b.mu.Unlock()
	n := min(len(b.queue), b.limit)
	batch := present(b.queue[:n])
	b.queue = slices.Delete(b.queue, 0, n)
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(context.Background()))
	f := &flight{callers: len(batch), cancel: cancel}
	for _, t := range batch {
		t.flight = f
	}
	b.boarding, b.crowded = false, n > 1
	b.launch()
	return ctx, batch
}

func (b *batcher[Q, A]) vacateLane() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lanes--
	b.launch()
}

// deliver gets each ticket of a batch its answer. One dead lease or denied key fails a whole request, as does its size,
// and then each goes again alone. Halving would take fewer requests, but more round trips than a slow link has time for.
func (b *batcher[Q, A]) deliver(ctx context.Context, batch []*ticket[Q, A]) {
	answers, err := ask(ctx, b.client, batch[len(batch)-1].began, func(context.Context) (map[*ticket[Q, A]]A, error) {
		return b.attempt(ctx, batch) // It runs while the flight has callers, who may want to hear how it ended.
	})
	if len(batch) > 1 && rejected(err) {
		if errors.Is(err, rpctypes.ErrTooManyOps) {
			b.mu.Lock()
			b.limit = min(b.limit, len(batch)/2)
			b.mu.Unlock()
		}
		for i := range batch {
			b.client.spawn(func() { b.deliver(ctx, batch[i:i+1]) })
		}
		return
	}
	b.settle(batch, answers, err)
}

// settle gives the tickets their answers, unless they have them.
func (b *batcher[Q, A]) settle(batch []*ticket[Q, A], answers map[*ticket[Q, A]]A, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, t := range batch {
		if t.settled {
			continue
		}
		t.answer, t.err, t.settled = answers[t], err, true
		if _, carried := answers[t]; !carried && err == nil {
			t.err = errNoAnswer // Its caller has left.
		}
		close(t.done)
	}
}

// attempt sends the requests whose callers are still there.
func (b *batcher[Q, A]) attempt(ctx context.Context, batch []*ticket[Q, A]) (map[*ticket[Q, A]]A, error) {
	b.mu.Lock()
	batch = present(batch)
	requests := make([]Q, len(batch))
	for i, t := range batch {
		requests[i] = t.request
		t.sent++
	}
	b.mu.Unlock()
	if len(batch) == 0 {
		return nil, nil
	}

	answers, err := b.send(ctx, requests)
	byTicket := make(map[*ticket[Q, A]]A, len(batch))
	b.mu.Lock()
	defer b.mu.Unlock()
	for i, t := range batch {
		if err == nil {
			byTicket[t] = answers[i]
		}
		if err == nil && b.missed(answers[i]) || rejected(err) {
			t.sent--
		}
	}
	return byTicket, err
}

// present returns the tickets whose callers still wait for an answer. The caller holds the batcher's mutex.
func present[Q, A any](tickets []*ticket[Q, A]) []*ticket[Q, A] {
	kept := make([]*ticket[Q, A], 0, len(tickets))
	for _, t := range tickets {
		if !t.left && !t.settled {
			kept = append(kept, t)
		}
	}
	return kept
}
