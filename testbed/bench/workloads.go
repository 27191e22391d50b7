package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/etcdlock/etcdlock"
)

const (
	briefHold = time.Millisecond
	longHold  = 10 * time.Millisecond
)

func lockName(i int) string { return "account/" + strconv.Itoa(i) }

// cycles has each caller of one client acquire and release a name of its own.
func cycles(ctx context.Context, t *turn, n int) ([]step, error) {
	one, err := t.connect(ctx, 1)
	steps := make([]step, n)
	for i := range steps {
		name := lockName(i)
		steps[i] = func(ctx context.Context) error { return one[0].lock.cycle(ctx, name) }
	}
	return steps, err
}

// refusals has each caller of one client try a name of its own, which another client holds.
func refusals(ctx context.Context, t *turn, n int) ([]step, error) {
	holder, err := t.connect(ctx, 1)
	if err != nil {
		return nil, err
	}
	err = inParallel(ctx, n, n, func(ctx context.Context, i int) error {
		_, err := holder[0].lock(ctx, lockName(i), false)
		return err
	})
	if err != nil {
		return nil, err
	}
	rival, err := t.connect(ctx, 1)
	steps := make([]step, n)
	for i := range steps {
		name := lockName(i)
		steps[i] = func(ctx context.Context) error {
			_, err := rival[0].lock(ctx, name, false)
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

// transfers has the callers of one client each lock two accounts at random.
func transfers(accounts int) workload {
	return func(ctx context.Context, t *turn, n int) ([]step, error) {
		contenders, err := t.connect(ctx, n)
		return pluck(contenders, func(c contender) step {
			return func(ctx context.Context) error {
				from := rand.N(accounts)
				pair := []string{lockName(from), lockName((from + 1 + rand.N(accounts-1)) % accounts)}
				return c.withAll(ctx, pair, func() error { return t.occupy(briefHold, pair...) })
			}
		}), err
	}
}

// clientsOf gives each of n callers a client of its own.
func clientsOf(ctx context.Context, t *turn, n int, call func(context.Context, int, contender) error) ([]step, error) {
	steps := make([]step, n)
	for i := range steps {
		one, err := t.connect(ctx, 1)
		if err != nil {
			return nil, err
		}
		steps[i] = func(ctx context.Context) error { return call(ctx, i, one[0]) }
	}
	return steps, nil
}

// slots has n clients each take any one of three names, and ask again at once.
func slots(ctx context.Context, t *turn, n int) ([]step, error) {
	names := []string{"slot/0", "slot/1", "slot/2"}
	return clientsOf(ctx, t, n, func(ctx context.Context, _ int, c contender) error {
		return c.withAny(ctx, names, func(name string) error { return t.occupy(longHold, name) })
	})
}

// with runs work under one lock.
func (lock locker) with(ctx context.Context, name string, work func() error) error {
	release, err := lock(ctx, name, true)
	if err != nil {
		return err
	}
	return errors.Join(work(), release(ctx))
}

// hot has n clients each hold the same lock, and ask for it again at once.
func hot(hold time.Duration) workload {
	return func(ctx context.Context, t *turn, n int) ([]step, error) {
		var last atomic.Int64
		return clientsOf(ctx, t, n, func(ctx context.Context, i int, c contender) error {
			asked := time.Now()
			return c.lock.with(ctx, "hot", func() error {
				t.granted(asked)
				if last.Swap(int64(i)) != int64(i) && t.timing.Load() {
					t.handovers.Add(1)
				}
				return t.occupy(hold, "hot")
			})
		})
	}
}

// farRival has one client take a lock again and again, and records the waits of another that is further from etcd.
func farRival(ctx context.Context, t *turn, _ int) ([]step, error) {
	// The rival rests after each turn, so that it always meets a client that has the lock to itself.
	const distance, rest = 40 * time.Millisecond, 300 * time.Millisecond
	link, err := t.env.cluster.Link()
	if err != nil {
		return nil, err
	}
	link.Delay(distance)
	far, err := t.connectTo(ctx, link.ClientConfig(), 1)
	if err != nil {
		return nil, err
	}
	near, err := clientsOf(ctx, t, 1, func(ctx context.Context, _ int, c contender) error {
		return c.lock.with(ctx, "hot", func() error { return t.occupy(longHold, "hot") })
	})
	return append(near, func(ctx context.Context) error {
		time.Sleep(rest)
		asked := time.Now()
		return far[0].lock.with(ctx, "hot", func() error { t.granted(asked); return t.occupy(longHold, "hot") })
	}), err
}

// busyNames has n clients each hold a name of its own about half of the time, and records the waits of one more, which
// wants them all.
func busyNames(ctx context.Context, t *turn, n int) ([]step, error) {
	names := make([]string, n)
	for i := range names {
		names[i] = lockName(i)
	}
	return clientsOf(ctx, t, n+1, func(ctx context.Context, i int, c contender) error {
		if i < n {
			time.Sleep(rand.N(2 * longHold))
			return c.lock.with(ctx, names[i], func() error { return t.occupy(rand.N(2*longHold), names[i]) })
		}
		time.Sleep(5 * longHold) // so that the others are at work again
		asked := time.Now()
		return c.withAll(ctx, names, func() error { t.granted(asked); return t.occupy(briefHold, names...) })
	})
}
