package main

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"time"
)

func lockName(i int) string { return "account/" + strconv.Itoa(i) }

// cycles has each caller of one client acquire and release a name of its own.
func cycles(ctx context.Context, t *turn, n int) ([]step, error) {
	lock, err := t.connect(ctx)
	steps := make([]step, n)
	for i := range steps {
		name := lockName(i)
		steps[i] = func(ctx context.Context) error {
			release, err := lock(ctx, name)
			if err != nil {
				return err
			}
			return release(ctx)
		}
	}
	return steps, err
}

// hot has n clients each hold the same lock, and ask for it again at once.
func hot(hold time.Duration) workload {
	return func(ctx context.Context, t *turn, n int) ([]step, error) {
		var last atomic.Int64
		steps := make([]step, n)
		for i := range steps {
			lock, err := t.connect(ctx)
			if err != nil {
				return nil, err
			}
			steps[i] = func(ctx context.Context) error {
				asked := time.Now()
				release, err := lock(ctx, "hot")
				if err != nil {
					return err
				}
				t.granted(asked)
				if last.Swap(int64(i)) != int64(i) && t.timing.Load() {
					t.handovers.Add(1)
				}
				return errors.Join(t.occupy(hold), release(ctx))
			}
		}
		return steps, nil
	}
}
