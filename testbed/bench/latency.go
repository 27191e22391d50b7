package main

import (
	"context"
	"flag"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"
)

type latency struct {
	rates, callers counts
	length         time.Duration
}

func (l *latency) flags(fs *flag.FlagSet, s *settings) {
	s.members = 3
	l.rates, l.callers = counts{116, 1160}, counts{64, 256, 1024}
	fs.Var(&l.rates, "rates", "`list` of acquisitions a second")
	fs.Var(&l.callers, "callers", "`list` of caller counts with which to look for the ceiling")
	fs.DurationVar(&l.length, "round", 30*time.Second, "time at each rate; each caller count gets a third of it")
}

func (l *latency) run(ctx context.Context, e *env) error {
	if err := e.start(ctx); err != nil {
		return err
	}
	e.printf("- One Client. For %v, calls arrive at random and do not wait for each other. Times are median / p99.\n",
		l.length)
	return profiled(e.profile, func() error {
		e.header("Offered /s", "Acquisitions", "Acquire, ms", "Release, ms", "Call began late by, ms")
		for _, rate := range l.rates {
			calls, err := openLoop(ctx, e, arrivals(rate, l.length), l.length)
			if err != nil {
				return err
			}
			e.row(whole(rate), whole(len(calls)),
				medianAndP99(pluck(calls, func(c call) time.Duration { return c.acquire })),
				medianAndP99(pluck(calls, func(c call) time.Duration { return c.release })),
				medianAndP99(pluck(calls, func(c call) time.Duration { return c.late })))
			if err := e.tidy(ctx); err != nil {
				return err
			}
		}
		e.header("Callers at full speed", "Cycles /s", "Acquire + release, ms")
		for _, n := range l.callers {
			o, err := e.measure(ctx, ours, cycles, n, l.length/3)
			if err != nil {
				return err
			}
			e.row(whole(n), whole(o.rate()), medianAndP99(o.latencies))
		}
		return nil
	})
}

type call struct{ due, late, acquire, release time.Duration }

// arrivals is a Poisson process, the same in every run.
func arrivals(perSecond int, length time.Duration) (calls []call) {
	random := rand.New(rand.NewPCG(1, 1))
	for due := time.Duration(0); due < length; {
		calls = append(calls, call{due: due})
		due += time.Duration(random.ExpFloat64() / float64(perSecond) * float64(time.Second))
	}
	return calls
}

// openLoop makes each call when it is due, however many are under way, and fills in its times.
func openLoop(ctx context.Context, e *env, calls []call, length time.Duration) ([]call, error) {
	ctx, cancel := context.WithTimeout(ctx, length+patience)
	defer cancel()
	c, err := connect(e.cluster.ClientConfig(), ours)
	if err != nil {
		return nil, err
	}
	defer c.close()
	if err := locker(c.lock).cycle(ctx, "warm-up"); err != nil {
		return nil, err
	}
	group, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	group.Go(func() error {
		for i := range calls {
			call := &calls[i]
			if err := sleep(ctx, call.due-time.Since(start)); err != nil {
				return err
			}
			group.Go(func() error {
				began := time.Now()
				release, err := c.lock(ctx, lockName(i), true)
				if err != nil {
					return err
				}
				granted := time.Now()
				err = release(ctx)
				call.late, call.acquire, call.release = began.Sub(start)-call.due, granted.Sub(began), time.Since(granted)
				return err
			})
		}
		return nil
	})
	return calls, group.Wait()
}
