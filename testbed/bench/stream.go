package main

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"
)

// A second is normal if none of the calls that were due in it failed, and nine in ten were quick.
const normalShare = 0.9

const leastQuick, mostQuick = 250 * time.Millisecond, time.Second

// quickLimit is how long a quick call may take. It follows the latencies before the fault, since a small machine can
// be slow without any. The floor is for noise, and the ceiling keeps an early collapse from passing for normal.
func quickLimit(steady []time.Duration) time.Duration {
	return min(max(2*quantile(steady, normalShare), leastQuick), mostQuick)
}

// An arrival is one call of a stream.
type arrival struct {
	due  time.Time
	late time.Duration // until it began, which is long only if this process is starved
	took time.Duration // zero while it is under way
	err  error
}

func (a arrival) failed() bool { return a.err != nil }

// A stream is calls that arrive at random, and do not wait for each other.
type stream struct {
	quick time.Duration // see quickLimit

	mu       sync.Mutex
	arrivals []arrival
}

// flow makes calls until stop is closed, and then waits for them. A call returns the time that should count.
func (s *stream) flow(stop <-chan struct{}, perSecond int, call func(i int) (time.Duration, error)) {
	var calls sync.WaitGroup
	defer calls.Wait()
	random := rand.New(rand.NewPCG(1, uint64(perSecond)))
	timer := time.NewTimer(0)
	defer timer.Stop()
	for i, due := 0, time.Now(); ; i++ {
		select {
		case <-stop:
			return
		case <-timer.C:
		}
		s.mu.Lock()
		s.arrivals = append(s.arrivals, arrival{due: due, late: time.Since(due)})
		s.mu.Unlock()
		calls.Go(func() {
			took, err := call(i)
			s.mu.Lock()
			defer s.mu.Unlock()
			s.arrivals[i].took, s.arrivals[i].err = took, err
		})
		due = due.Add(time.Duration(random.ExpFloat64() / float64(perSecond) * float64(time.Second)))
		timer.Reset(time.Until(due))
	}
}

// between returns the calls that were due in [from, to).
func (s *stream) between(from, to time.Time) []arrival {
	s.mu.Lock()
	defer s.mu.Unlock()
	index := func(t time.Time) int {
		i, _ := slices.BinarySearchFunc(s.arrivals, t, func(a arrival, t time.Time) int { return a.due.Compare(t) })
		return i
	}
	return slices.Clone(s.arrivals[index(from):index(to)])
}

func (s *stream) second(from time.Time, n int) []arrival {
	from = from.Add(time.Duration(n) * time.Second)
	return s.between(from, from.Add(time.Second))
}

// normalSince returns when the last second that was not normal ended, of the first n after from.
func (s *stream) normalSince(from time.Time, n int) time.Duration {
	for ; n > 0; n-- {
		calls := s.second(from, n-1)
		quick := count(calls, func(a arrival) bool { return a.took > 0 && a.late+a.took <= s.quick })
		if slices.ContainsFunc(calls, arrival.failed) || float64(quick) < normalShare*float64(len(calls)) {
			break
		}
	}
	return time.Duration(n) * time.Second
}

// awaitNormal waits until calls have been normal for settle and done is closed, or else for limit. It returns how many
// seconds after from it has seen.
func (s *stream) awaitNormal(ctx context.Context, from time.Time, settle, limit time.Duration, done <-chan struct{},
) int {
	for n := 1; ; n++ {
		seen := time.Duration(n) * time.Second
		if sleep(ctx, time.Until(from.Add(seen+s.quick))) != nil || seen >= limit {
			return n
		}
		select {
		case <-done:
			if seen-s.normalSince(from, n) >= settle {
				return n
			}
		default:
		}
	}
}

// timeline gives the ninth decile of each second in milliseconds, with a ! if a call failed.
func (s *stream) timeline(from, to time.Time) string {
	var cells []string
	for n := range int(to.Sub(from) / time.Second) {
		calls := s.second(from, n)
		cell := whole(1000 * quantile(durations(calls), normalShare).Seconds())
		if slices.ContainsFunc(calls, arrival.failed) {
			cell += "!"
		}
		cells = append(cells, cell)
	}
	return strings.Join(cells, " ")
}

func durations(calls []arrival) []time.Duration {
	return pluck(calls, func(a arrival) time.Duration { return a.took })
}
