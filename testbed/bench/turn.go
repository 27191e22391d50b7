package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/etcdlock/etcdlock"
)

// A turn is one side's part in one round. Callers repeat their step through a warm-up and then a timed window, with no
// break in between. Its connections and leases are its own, and are gone before the next turn begins.
type turn struct {
	env     *env
	side    side
	clients []*client

	timing    atomic.Bool
	handovers atomic.Int64
}

// A workload sets up a turn, and returns the step of each of n callers.
type workload func(ctx context.Context, t *turn, n int) ([]step, error)

// An outcome is what happened in a turn's window.
type outcome struct {
	seconds   float64
	steps     []int // by caller
	latencies []time.Duration
	handovers float64 // grants to another client than the one before
	entries   float64 // in etcd's raft log
}

func (o outcome) rate() float64 { return float64(sum(o.steps)) / o.seconds }

func (e *env) measure(ctx context.Context, s side, work workload, n int, window time.Duration) (outcome, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*window+patience)
	defer cancel()
	t := &turn{env: e, side: s}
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
	o := outcome{steps: make([]int, len(steps))}
	latencies := make([][]time.Duration, len(steps))
	var over atomic.Bool
	group, ctx := errgroup.WithContext(ctx)
	for i, step := range steps {
		group.Go(func() error {
			for !over.Load() {
				began := time.Now()
				if err := step(ctx); err != nil {
					return err
				}
				// A step that outlasts the window adds to the latencies alone, so that a starved caller shows there.
				if t.timing.Load() {
					o.steps[i]++
				} else if !over.Load() {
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
		over.Store(true)
		t.timing.Store(false)
		o.seconds, o.entries = time.Since(began).Seconds(), last-first
		return err
	})
	err := group.Wait()
	o.latencies, o.handovers = slices.Concat(latencies...), float64(t.handovers.Load())
	return o, err
}

// connect returns n contenders on one new connection.
func (t *turn) connect(ctx context.Context, n int) ([]locker, error) {
	c, err := connect(t.env.cluster.ClientConfig(), t.side)
	if err != nil {
		return nil, err
	}
	t.clients = append(t.clients, c)
	lockers := make([]locker, n)
	return lockers, inParallel(ctx, n, n, func(ctx context.Context, i int) (err error) {
		lockers[i], err = c.locker(ctx)
		return err
	})
}

func lockName(i int) string { return "account/" + strconv.Itoa(i) }

// cycles has each caller of one client acquire and release a name of its own.
func cycles(ctx context.Context, t *turn, n int) ([]step, error) {
	lockers, err := t.connect(ctx, 1)
	steps := make([]step, n)
	for i := range steps {
		name := lockName(i)
		steps[i] = func(ctx context.Context) error { return lockers[0].cycle(ctx, name) }
	}
	return steps, err
}

// refusals spreads the callers of one client over some names that another client holds.
func refusals(names int) workload {
	return func(ctx context.Context, t *turn, n int) ([]step, error) {
		holder, err := t.connect(ctx, 1)
		if err != nil {
			return nil, err
		}
		err = inParallel(ctx, names, names, func(ctx context.Context, i int) error {
			_, err := holder[0](ctx, lockName(i), false)
			return err
		})
		if err != nil {
			return nil, err
		}
		lockers, err := t.connect(ctx, (n+names-1)/names) // only callers of one name need to be separate contenders
		steps := make([]step, n)
		for i := range steps {
			name := lockName(i % names)
			steps[i] = func(ctx context.Context) error {
				_, err := lockers[i/names](ctx, name, false)
				switch {
				case err == nil:
					return fmt.Errorf("%s: %w", name, errTwoHolders)
				case errors.Is(err, etcdlock.ErrHeld):
					return nil
				}
				return err
			}
		}
		return steps, err
	}
}

var errTwoHolders = errors.New("two holders at once")

// hot has n clients each hold the same lock for 1 ms, and ask for it again at once.
func hot(ctx context.Context, t *turn, n int) ([]step, error) {
	var inside, last atomic.Int64
	steps := make([]step, n)
	for i := range steps {
		lockers, err := t.connect(ctx, 1)
		if err != nil {
			return nil, err
		}
		steps[i] = func(ctx context.Context) error {
			release, err := lockers[0](ctx, "hot", true)
			if err != nil {
				return err
			}
			if inside.Add(1) != 1 {
				return errTwoHolders
			}
			handedOver := last.Swap(int64(i)) != int64(i)
			time.Sleep(time.Millisecond)
			inside.Add(-1)
			err = release(ctx)
			if handedOver && t.timing.Load() {
				t.handovers.Add(1)
			}
			return err
		}
	}
	return steps, nil
}
