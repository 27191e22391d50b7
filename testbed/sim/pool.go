package main

import (
	"context"
	"iter"
	"time"

	"golang.org/x/sync/errgroup"
)

// seedRange yields the options' seeds, for as long as their time lasts.
func seedRange(opts options) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		start := time.Now()
		for seed := opts.first; seed <= opts.last && yield(seed); seed++ {
			if opts.limit > 0 && time.Since(start) > opts.limit {
				return
			}
		}
	}
}

// outcomes runs seeds in child processes, and yields each outcome as it comes. An error is the last thing yielded.
func outcomes(ctx context.Context, program string, opts options, seeds iter.Seq[uint64]) iter.Seq2[outcome, error] {
	return func(yield func(outcome, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		group, ctx := errgroup.WithContext(ctx)
		todo, done := make(chan uint64), make(chan outcome)
		group.Go(func() error {
			defer close(todo)
			for seed := range seeds {
				select {
				case todo <- seed:
				case <-ctx.Done():
					return ctx.Err()
				}
			}
			return nil
		})
		for range opts.parallel {
			group.Go(func() error { return work(ctx, program, todo, done) })
		}
		var err error
		go func() {
			err = group.Wait()
			close(done)
		}()
		wanted := true
		for o := range done {
			if wanted = wanted && yield(o, nil); !wanted {
				cancel()
			}
		}
		if wanted && err != nil {
			yield(outcome{}, err)
		}
	}
}

func work(ctx context.Context, program string, todo <-chan uint64, done chan<- outcome) (err error) {
	var c *child
	defer func() {
		if c != nil {
			c.end()
		}
	}()
	for seed := range todo {
		if c == nil {
			if c, err = startChild(ctx, program); err != nil {
				return err
			}
		}
		o := c.run(seed)
		if len(o.Failures) > 0 {
			c = nil
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		done <- o
	}
	return nil
}

// replay runs a failed seed again, and counts the runs that break the rule that it broke first.
func replay(ctx context.Context, program string, opts options, failed outcome) (again int, _ error) {
	same := func(yield func(uint64) bool) {
		for range opts.replays {
			if !yield(failed.Seed) {
				return
			}
		}
	}
	for o, err := range outcomes(ctx, program, opts, same) {
		if err != nil {
			return again, err
		}
		if len(breaches(o, failed.Failures[0].Rule)) > 0 {
			again++
		}
	}
	return again, nil
}
