package main

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// A turn is one side's part in one round. Callers repeat their step through a warm-up and then a timed window, with no
// break in between. Its connections and leases are its own, and are gone before the next turn begins.
type turn struct {
	env     *env
	side    side
	clients []*client

	callsPerStep int // 1, unless a step is a whole batch

	timing, over atomic.Bool // the window
	handovers    atomic.Int64
	occupancy

	mu    sync.Mutex
	waits []time.Duration
}

// A workload sets up a turn, and returns the step of each of n callers.
type workload func(ctx context.Context, t *turn, n int) ([]step, error)

// An outcome is what happened in a turn's window.
type outcome struct {
	seconds   float64
	calls     int
	latencies []time.Duration
	waits     []time.Duration // for a grant, where the workload records them
	handovers float64         // grants to another client than the one before
	entries   float64         // in etcd's raft log
}

func (o outcome) rate() float64 { return float64(o.calls) / o.seconds }

func (o outcome) handoverRate() float64 { return o.handovers / o.seconds }

func (o outcome) entriesPerCall() float64 { return o.entries / float64(o.calls) }

func (e *env) measure(ctx context.Context, s side, work workload, n int, window time.Duration) (outcome, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*window+patience)
	defer cancel()
	t := &turn{env: e, side: s, callsPerStep: 1}
	var o outcome
	steps, err := work(ctx, t, n)
	if err == nil {
		o, err = t.play(ctx, steps, window)
	}
	for _, c := range t.clients {
		c.close()
	}
	if err != nil {
		return o, err
	}
	return o, e.tidy(ctx)
}

func (t *turn) play(ctx context.Context, steps []step, window time.Duration) (outcome, error) {
	var o outcome
	done := make([]int, len(steps))
	latencies := make([][]time.Duration, len(steps))
	group, ctx := errgroup.WithContext(ctx)
	for i, step := range steps {
		group.Go(func() error {
			for !t.over.Load() {
				began := time.Now()
				if err := step(ctx); err != nil {
					return err
				}
				// A step that outlasts the window adds to the latencies alone, so that a starved caller shows there.
				if t.timing.Load() {
					done[i] += t.callsPerStep
				} else if !t.over.Load() {
					continue
				}
				latencies[i] = append(latencies[i], time.Since(began))
			}
			return nil
		})
	}
	group.Go(func() error {
		mark := func(after time.Duration) (float64, error) {
			if err := sleep(ctx, after); err != nil {
				return 0, err
			}
			return t.env.cluster.Metric(ctx, 0, "etcd_server_proposals_committed_total")
		}
		first, err := mark(window / 8)
		if err != nil {
			return err
		}
		began := time.Now()
		t.timing.Store(true)
		last, err := mark(window)
		t.over.Store(true)
		t.timing.Store(false)
		o.seconds, o.entries = time.Since(began).Seconds(), last-first
		return err
	})
	err := group.Wait()
	o.calls = sum(done)
	o.latencies, o.waits, o.handovers = slices.Concat(latencies...), t.waits, float64(t.handovers.Load())
	return o, err
}

// connect returns a locker on a new connection.
func (t *turn) connect(ctx context.Context) (locker, error) {
	c, err := t.dial()
	if err != nil {
		return nil, err
	}
	return newLocker[t.side](c, ctx)
}

// dial returns a client that is closed at the end of the turn.
func (t *turn) dial() (*client, error) {
	c, err := connect(t.env.cluster.ClientConfig(), t.side)
	if err == nil {
		t.clients = append(t.clients, c)
	}
	return c, err
}

var errTwoHolders = errors.New("two holders at once")

// An occupancy says whether a caller is at work under one lock.
type occupancy struct{ taken atomic.Bool }

// occupy is the work under the lock. It takes d, and fails if another caller is at work.
func (o *occupancy) occupy(d time.Duration) error {
	if o.taken.Swap(true) {
		return errTwoHolders
	}
	defer o.taken.Store(false)
	time.Sleep(d)
	return nil
}

// granted records a wait that has just ended. One that outlasts the window counts, so that starvation shows.
func (t *turn) granted(asked time.Time) {
	if wait := time.Since(asked); t.timing.Load() || t.over.Load() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.waits = append(t.waits, wait)
	}
}
