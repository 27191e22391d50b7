// Package world runs one seed of the simulation: the campaign's workers, resource and checks, around the model of etcd,
// on fake time.
package world

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/testbed/campaign/check"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/observer"
	"github.com/etcdlock/etcdlock/testbed/campaign/resource"
	"github.com/etcdlock/etcdlock/testbed/campaign/workload"
	"github.com/etcdlock/etcdlock/testbed/sim/model"
)

// A Result is what came of a seed.
type Result struct {
	check.Report
	Plan                   string
	Simulated, UnderFaults time.Duration
	Faults                 map[string]int
	Incidents              map[model.Incident]int
	Uncovered              []string // breaches of check.Progress: what one short seed need not do, but some seed must
	Events                 []history.Event
}

type world struct {
	plan
	memory   *history.Memory
	log      *history.Log
	cluster  *model.Cluster
	operator *clientv3.Client
	resource *resource.Resource
	working  context.Context // ends when the workers are to finish their turns
	stopWork context.CancelFunc
	dying    sync.WaitGroup
	findings check.Report // what the history alone would not show

	mu      sync.Mutex
	workers []*worker
	started int
}

// Run simulates a seed, and checks its history. If that fails, goroutines may be left behind.
func Run(t *testing.T, seed uint64) Result {
	w := &world{plan: newPlan(seed)}
	res := Result{Plan: w.String(), Faults: map[string]int{}}
	func() {
		defer func() {
			if left := recover(); left != nil { // which is how synctest tells of goroutines that never end
				w.findings.Failf(check.API, "%v\n%s", left, stacks("synctest bubble"))
			}
		}()
		synctest.Test(t, func(*testing.T) { w.run(&res) })
	}()
	res.Events = w.memory.Events()
	res.Report = check.Run(res.Events, check.Config{TTL: w.ttl, RenewEvery: w.renewalPeriod(), Exact: true})
	failures := slices.Concat(res.Failures, w.findings.Failures)
	res.Failures = nil
	for _, f := range failures {
		if f.Rule == check.Progress {
			res.Uncovered = append(res.Uncovered, f.Detail)
		} else {
			res.Failures = append(res.Failures, f)
		}
	}
	for _, e := range res.Events {
		if e.Kind == history.Fault {
			kind, _, _ := strings.Cut(e.Detail, " ")
			res.Faults[kind]++
		}
	}
	return res
}

func (w *world) run(res *Result) {
	start := time.Now()
	w.memory = history.NewMemory()
	w.log = w.memory.Log("world")
	w.resource = resource.New(w.log, true)
	truth := newTruth(w.memory.Log("etcd"))
	w.cluster = model.New(model.Config{
		Seed: w.seed, Latency: w.latency, OnChange: truth.change, OnElection: truth.election,
	})
	defer w.cluster.Close()
	w.operator = must(clientv3.New(w.cluster.NewDirectLink().ClientConfig()))
	defer w.operator.Close()

	w.working, w.stopWork = context.WithCancel(context.Background())
	defer w.stopWork()
	for range w.crew {
		w.workers = append(w.workers, w.startWorker())
	}
	w.injectAll()
	res.UnderFaults = time.Since(start)
	w.settle()
	res.Simulated, res.Incidents = time.Since(start), w.cluster.Incidents()
}

// settle checks that the healed system works, and then empties, and ends the workers.
func (w *world) settle() {
	// Time for a dead worker's lease, a long hold, an election's extension, and gRPC's wait before it dials again.
	patience := 3*w.ttl + 30*time.Second
	healed, healedAt := w.log.Now(), time.Now()
	w.expect(patience, 100*time.Millisecond, func(context.Context) error {
		if _, workers := w.resource.WrittenSince(healed, workload.BusyNames()); workers < len(w.workers) {
			return fmt.Errorf("only %d workers updated", workers)
		}
		return nil
	})
	w.stopWork()
	for _, worker := range w.workers {
		w.await(patience, worker.name+" to finish its turns", func() { <-worker.idle })
	}
	for w.cluster.Buffered() > 0 && time.Since(healedAt) < w.lateness {
		time.Sleep(w.ttl / 10)
	}
	w.expect(patience, w.ttl/2, func(ctx context.Context) error { return observer.Records(ctx, w.operator) })
	if w.lapse {
		w.expect(20*time.Minute, time.Minute, w.empty)
	}
	for _, worker := range w.workers {
		w.await(patience, worker.name+" to close", worker.Close)
	}
	w.await(patience, "the killed workers to end", w.dying.Wait)
	w.expect(patience, w.ttl/2, w.empty)
	if left := stacks(library+".", library+"/internal/"); left != "" {
		w.findings.Failf(check.API, "after Close:\n%s", left)
	}
	for _, worker := range w.workers {
		_ = worker.etcd.Close()
	}
}

func (w *world) empty(ctx context.Context) error {
	_, err := observer.Empty(ctx, w.operator)
	return err
}

// expect fails the run unless condition returns nil in time.
func (w *world) expect(patience, every time.Duration, condition func(context.Context) error) {
	for deadline := time.Now().Add(patience); ; time.Sleep(every) {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		err := condition(ctx)
		if cancel(); err == nil {
			return
		}
		if time.Now().After(deadline) {
			w.findings.Failf(check.Recovery, "at %v, after %v: %v", w.log.Now(), patience, err)
			return
		}
	}
}

// await fails the run unless wait returns in time.
func (w *world) await(patience time.Duration, what string, wait func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		wait()
	}()
	select {
	case <-done:
	case <-time.After(patience):
		w.findings.Failf(check.Recovery, "at %v, waited %v for %s:\n%s",
			w.log.Now(), patience, what, stacks(library+"."))
	}
}

const library = "github.com/etcdlock/etcdlock"

// stacks returns those of the goroutines that mention any of the given texts.
func stacks(texts ...string) string {
	buf := make([]byte, 256<<10)
	var found []string
	for stack := range strings.SplitSeq(string(buf[:runtime.Stack(buf, true)]), "\n\n") {
		for _, text := range texts {
			if strings.Contains(stack, text) {
				found = append(found, stack)
				break
			}
		}
	}
	return strings.Join(found, "\n\n")
}

// must is for constructors that fail only if this package gives them a bad configuration.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
