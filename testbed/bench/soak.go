package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const (
	defaultQuota        = 2048 // MiB
	samplesPerRetention = 8
)

var errTooShort = errors.New("too short to judge growth: raise -cycles or lower -retention")

// A sample is the state of the client and of etcd at one moment.
type sample struct {
	at                                 time.Duration
	cycles                             int
	heap, goroutines, leases, database float64 // sizes in MiB
}

type soak struct {
	cycles, callers int
	retention       time.Duration
}

func (s *soak) flags(fs *flag.FlagSet, _ *settings) {
	fs.IntVar(&s.cycles, "cycles", 10_000_000, "acquires and releases, each of a new name")
	fs.IntVar(&s.callers, "callers", 256, "goroutines on the one Client")
	fs.DurationVar(&s.retention, "retention", 30*time.Second, "history that etcd's compaction keeps")
}

func (s *soak) run(ctx context.Context, e *env) error {
	// With its default of 1,000 keys and then a pause, compaction can fall behind writes at this speed.
	batch := "compaction-batch-limit=10000"
	if cluster.Version(e.version) == cluster.V35 {
		batch = "experimental-" + batch
	}
	err := e.start(ctx, "--auto-compaction-mode=periodic", "--auto-compaction-retention="+s.retention.String(), "--"+batch)
	if err != nil {
		return err
	}
	var samples []sample
	err = profiled(e.profile, func() (err error) {
		samples, err = s.play(ctx, e)
		return err
	})
	e.printf("- %s on one Client, each cycle on a new name.\n", plural(s.callers, "caller"))
	e.header("Time", "Cycles", "Cycles /s", "Client heap, MiB", "Goroutines", "Leases", "Database, MiB")
	var shown sample
	for i, m := range samples {
		if (i+1)%((len(samples)+9)/10) == 0 || i == len(samples)-1 {
			e.row(m.at.Round(time.Second).String(), whole(m.cycles),
				whole(float64(m.cycles-shown.cycles)/(m.at-shown.at).Seconds()),
				fixed(m.heap, 1), whole(m.goroutines), whole(m.leases), whole(m.database))
			shown = m
		}
	}
	if err != nil {
		return err
	}
	e.printf("\n%s without an error, %s a second.\n", plural(shown.cycles, "cycle"),
		whole(float64(shown.cycles)/shown.at.Seconds()))
	// History peaks at two retentions. The last sample is of an idle client.
	return judge(e, samples[:len(samples)-1], max(3*s.retention, 15*time.Second))
}

func (s *soak) play(ctx context.Context, e *env) (samples []sample, err error) {
	c, err := connect(e.cluster.ClientConfig(), ours)
	if err != nil {
		return nil, err
	}
	defer c.close()
	var done atomic.Int64
	began, finished := time.Now(), make(chan struct{})
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(finished)
		return inParallel(ctx, s.callers, s.cycles, func(ctx context.Context, i int) error {
			// Half go by Acquire, which keeps state for each name, and half by TryAcquire, which hides no error.
			release, err := c.lock(ctx, lockName(i), i%2 == 0)
			if err == nil {
				err = release(ctx)
			}
			if err != nil {
				return fmt.Errorf("cycle %d: %w", i, err)
			}
			done.Add(1)
			return nil
		})
	})
	group.Go(func() error {
		for last := false; !last; {
			select {
			case <-finished:
				last = true
			case <-time.After(s.retention / samplesPerRetention):
			}
			m := sample{at: time.Since(began), cycles: int(done.Load())}
			if err := m.read(ctx, e); err != nil {
				return err
			}
			samples = append(samples, m)
			fmt.Fprintf(e.log, "%v  %s cycles  %s MiB\n", m.at.Round(time.Second), whole(m.cycles), whole(m.database))
			if m.database > defaultQuota {
				return fmt.Errorf("the database passed etcd's default quota of %d MiB", defaultQuota)
			}
		}
		return nil
	})
	err = group.Wait()
	return samples, err
}

func (m *sample) read(ctx context.Context, e *env) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	heap, _ := liveBytes()
	m.heap, m.goroutines = heap/mib, float64(runtime.NumGoroutine())
	leases, err := e.cluster.Client().Leases(ctx)
	if err != nil {
		return err
	}
	m.leases = float64(len(leases.Leases))
	for i := range e.members {
		size, err := e.cluster.Metric(ctx, i, "etcd_mvcc_db_total_size_in_bytes")
		if err != nil {
			return err
		}
		m.database = max(m.database, size/mib)
	}
	return nil
}

// judge compares the medians of the first and the last third of the samples taken after settling. Each gauge may rise
// by a fifth, and by a little slack where it is too small for a fifth to cover its noise.
func judge(e *env, all []sample, settle time.Duration) (grown error) {
	samples := slices.DeleteFunc(slices.Clone(all), func(m sample) bool { return m.at < settle })
	third := len(samples) / 3
	if third < 3 {
		return errTooShort
	}
	// The database's file follows the busiest stretch so far, so a machine that speeds up is no leak.
	faster := busiest(all) / busiest(all[:len(all)-len(samples)+third/2+1])
	e.header(fmt.Sprintf("After the first %v", settle), "Median, first third", "last third", "Peak", "Result")
	for _, gauge := range []struct {
		name        string
		rise, slack float64
		of          func(sample) float64
	}{
		{"Client heap, MiB", 1.2, 0.5, func(m sample) float64 { return m.heap }},
		{"Goroutines", 1.2, 20, func(m sample) float64 { return m.goroutines }},
		{"Leases", 1.2, 20, func(m sample) float64 { return m.leases }},
		{"Database, MiB", 1.2 * faster, 4, func(m sample) float64 { return m.database }},
	} {
		values, result := pluck(samples, gauge.of), "flat"
		early, late := median(values[:third]), median(values[len(values)-third:])
		if late > early*gauge.rise+gauge.slack {
			result = "**grows**"
			grown = errors.Join(grown, fmt.Errorf("%s: grew from %.1f to %.1f", gauge.name, early, late))
		} else if late > early*1.2+gauge.slack {
			result = "rose with the rate"
		}
		e.row(gauge.name, fixed(early, 1), fixed(late, 1), fixed(slices.Max(values), 1), result)
	}
	return grown
}

// busiest is the most cycles in any two retentions.
func busiest(samples []sample) float64 {
	most := 1
	for i, m := range samples {
		most = max(most, m.cycles-samples[max(i-2*samplesPerRetention, 0)].cycles)
	}
	return float64(most)
}
