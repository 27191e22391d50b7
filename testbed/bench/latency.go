package main

import (
	"context"
	"errors"
	"flag"
	"slices"
	"time"
)

type latency struct {
	rates   counts
	callers int
	length  time.Duration
}

func (l *latency) flags(fs *flag.FlagSet, s *settings) {
	s.members, l.rates = 3, counts{plannedRate, 10 * plannedRate}
	fs.Var(&l.rates, "rates", "`list` of acquisitions a second")
	fs.IntVar(&l.callers, "callers", 1024, "callers at full speed, with which to look for the ceiling")
	fs.DurationVar(&l.length, "round", 10*time.Second, "time for each row")
}

func (l *latency) run(ctx context.Context, e *env) error {
	if err := e.start(ctx); err != nil {
		return err
	}
	e.printf("- One Client, for %v in each row.\n", l.length)
	return profiled(e.profile, func() error {
		e.header("Load", "Locks /s", "Timed", "Median / p99, ms")
		for _, rate := range l.rates {
			took, err := l.acquireAt(ctx, e, rate)
			if err != nil {
				return err
			}
			e.row(whole(rate)+" a second, at random", whole(float64(len(took))/l.length.Seconds()), "Acquire", medianAndP99(took))
		}
		o, err := e.measure(ctx, ours, cycles, l.callers, l.length)
		if err == nil {
			e.row(plural(l.callers, "caller")+" at full speed", whole(o.rate()), "Acquire and release", medianAndP99(o.latencies))
		}
		return err
	})
}

// acquireAt takes and releases locks at a rate, and returns how long each acquire took.
func (l *latency) acquireAt(ctx context.Context, e *env, rate int) ([]time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, l.length+patience)
	defer cancel()
	c, err := connect(e.cluster.ClientConfig(), ours)
	if err != nil {
		return nil, err
	}
	defer c.close()
	if err := locker(c.lock).cycle(ctx, "warm-up"); err != nil {
		return nil, err
	}
	window, stop := context.WithTimeout(ctx, l.length)
	defer stop()
	var calls stream
	calls.flow(window.Done(), rate, func(i int) (time.Duration, error) {
		began := time.Now()
		release, err := c.lock(ctx, lockName(i), true)
		if err != nil {
			return 0, err
		}
		took := time.Since(began)
		return took, release(ctx)
	})
	if i := slices.IndexFunc(calls.arrivals, arrival.failed); i >= 0 {
		err = calls.arrivals[i].err
	}
	return durations(calls.arrivals), errors.Join(err, e.tidy(ctx))
}
