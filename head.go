package etcdlock

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/lease"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
	"github.com/etcdlock/etcdlock/internal/waitq"
)

// localWait is how long a head waits for a lock of its own Client before it asks etcd. If that lock is released in
// time, no hint has to be written.
const localWait = 20 * time.Millisecond

// A head is the first caller in one of the Client's wait queues. Only the head asks etcd for the lock.
type head struct {
	client *Client
	req    *acquireRequest
	queue  *waitq.Queue

	hints   *lease.Reservation // nil until it takes a hint
	unknown bool               // etcd may still apply an unanswered put of a hint
	unwatch []func()
	wake    chan struct{}

	mu      sync.Mutex
	changed map[int]bool // by index, the names that the watch has reported since they were read; true if deleted
}

// lead asks for the lock until it is granted. If waiting ends first, it returns neither a lock nor an error.
func (h *head) lead(ctx, waiting context.Context) (*Lock, error) {
	c, req := h.client, h.req
	defer h.leave()
	readFirst := !req.anyOne && !h.awaitLocalRelease(waiting) || req.wait.Contended()
	if pause := req.wait.FirstPause(); pause > 0 {
		h.queue.Pausing(pause)
		task.Sleep(waiting, pause)
	}
	var changed []int
	for pauses := task.Backoff(100*time.Millisecond, 600*time.Millisecond); waiting.Err() == nil; {
		sent := time.Now()
		request, cancel := req.bound(ctx)
		h.queue.Asking()
		lock, err := c.ask(request, req, readFirst, changed)
		cutShort := request.Err() != nil
		cancel()

		switch took := time.Since(sent); {
		case err == nil && req.anyOne:
			h.queue.Answered(errQueued, req.revision, took)
			return lock, nil
		case err == nil: // The callers behind now wait for this grant as for any other holder's.
			h.queue.Answered(c.heldError(lock.Grant()), req.revision, took)
			req.wait.Granted()
			return lock, nil
		case stillWaiting(err):
			h.queue.Answered(err, req.revision, took)
			if !req.anyOne && h.takeHints(waiting) {
				h.queue.Answered(err, 0, 0)
			}
			pauses.Reset()
			readFirst, changed = h.awaitChance(waiting)
			continue
		case errors.Is(err, rpctypes.ErrTooManyOps) && !req.noHints:
			req.wait.Forget(c.targetOf(req, 0, len(req.names)).hints()...)
			req.noHints, h.unknown, readFirst = true, true, true
			continue
		case !errors.Is(err, ErrUnavailable):
			h.queue.Answered(nil, 0, 0)
			return nil, err
		case cutShort: // The caller's own limit ended the request, which is no sign of an outage.
			return nil, nil
		case errors.Is(err, hedge.ErrNoAnswer):
			err = errSilent
		}
		h.queue.Answered(err, 0, 0)
		task.Sleep(waiting, pauses.NextBackOff())
		readFirst, changed = true, nil
	}
	return nil, nil
}

// awaitLocalRelease waits a little for a lock of this Client that is in the way, and reports whether there is none now.
func (h *head) awaitLocalRelease(ctx context.Context) bool {
	released := h.client.leases.Released(h.req.records)
	if released == nil {
		return true
	}
	wait := localWait
	if deadline, ok := ctx.Deadline(); ok {
		wait = min(wait, time.Until(deadline)-waitq.LastCall)
	}
	return task.Await(ctx, released, wait)
}

// awaitChance waits after a refusal, and returns when the call should ask again. readFirst is true unless the watch has
// just reported the release of the call's only name. For a DoAny, changed lists the names to read, or is nil for all.
//
// A runner-up watches its names. So does a DoAny, which takes no hints and has too many names to poll. Other waiters poll.
func (h *head) awaitChance(ctx context.Context) (readFirst bool, changed []int) {
	c, req := h.client, h.req
	watching := req.anyOne || req.wait.Hints() == len(req.names)
	h.watch(watching)

	pause := req.wait.Pause(watching)
	if !watching {
		released := c.leases.Released(req.records)
		if released == nil {
			h.queue.Pausing(pause)
		}
		task.Await(ctx, released, pause)
		return true, nil
	}
	var poll <-chan time.Time
	if !req.anyOne || req.wait.Yielding() {
		poll = time.After(pause)
	}
	select {
	case <-h.wake:
	case <-poll:
		return true, nil
	case <-ctx.Done():
	}
	// Every DoAny that waits hears of each release. The more races this call has lost, the longer it lets others go first.
	if req.lostRaces > 0 {
		task.Sleep(ctx, task.Jitter(time.Millisecond<<min(req.lostRaces, 7)))
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	defer clear(h.changed)
	return len(req.names) > 1 || !h.changed[0], slices.Collect(maps.Keys(h.changed))
}

// takeHints makes the call the runner-up of each name that has no earlier waiter. If that fails, the call loses only
// its place in line. takeHints reports whether etcd answered.
func (h *head) takeHints(ctx context.Context) (answered bool) {
	c, req := h.client, h.req
	claims := req.wait.Claims(c.leases.Has(req.ttl))
	if len(claims) == 0 {
		return true
	}
	h.watch(len(claims)+req.wait.Hints() == len(req.names)) // Start early, so the watch is ready when etcd answers.
	h.queue.Asking()
	began, err := time.Now(), c.store.Admit(ctx)
	if h.hints == nil && err == nil {
		h.hints, err = c.leases.Reserve(ctx, began, req.ttl, c.targetOf(req, 0, len(req.names)).hints(), nil)
	}
	if err != nil {
		req.wait.SetBack()
		return !errors.Is(err, ErrUnavailable)
	}
	outs, unknowns, errs := make([]store.Outcome, len(claims)), make([]bool, len(claims)), make([]error, len(claims))
	var wg sync.WaitGroup
	for i, claim := range claims {
		wg.Go(func() { outs[i], unknowns[i], errs[i] = h.hints.Put(ctx, began, claim) })
	}
	wg.Wait()
	h.unknown = h.unknown || slices.Contains(unknowns, true)
	for i, claim := range claims {
		if errs[i] == nil {
			req.wait.Claimed(claim, outs[i])
		}
	}
	if err = errors.Join(errs...); err != nil {
		if req.wait.SetBack(); errors.Is(err, lease.ErrAgain) { // The lease has ended.
			h.hints.Drop()
			h.hints = nil
		}
	}
	return !errors.Is(err, ErrUnavailable)
}

// watch starts or stops watching the names.
func (h *head) watch(on bool) {
	if on == (h.unwatch != nil) {
		return
	}
	for _, stop := range h.unwatch {
		stop()
	}
	if h.unwatch = nil; !on {
		return
	}
	h.wake, h.changed = make(chan struct{}, 1), map[int]bool{}
	for i, key := range h.req.records {
		h.unwatch = append(h.unwatch, h.client.watches.Follow(key, h.req.revision, func(deleted bool) {
			h.mu.Lock()
			defer h.mu.Unlock()
			if len(h.changed) == 0 { // One wake-up covers all changes until awaitChance takes them.
				task.Poke(h.wake)
			}
			h.changed[i] = deleted
		}))
	}
}

// leave stops the watch, and asks a sweep to delete any hints that the call may still have in etcd.
func (h *head) leave() {
	h.watch(false)
	switch {
	case h.hints == nil:
	case h.unknown || h.req.wait.Hints() > 0:
		h.hints.Abandon(0)
	default:
		h.hints.Drop()
	}
}
