package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/check"
	"github.com/etcdlock/etcdlock/testbed/sim/model"
	"github.com/etcdlock/etcdlock/testbed/sim/world"
)

// report prints a seed's first failure with a short history, and writes all of both to a file in dir.
func report(out io.Writer, o outcome, dir, label string) error {
	var whole strings.Builder
	fmt.Fprintf(&whole, "seed %d: %s\n", o.Seed, o.Plan)
	for _, f := range o.Failures {
		fmt.Fprintf(&whole, "%s: %s\n", f.Rule, f.Detail)
	}
	for _, e := range o.Events {
		fmt.Fprintln(&whole, world.Format(e))
	}
	path := filepath.Join(dir, fmt.Sprintf("sim-%s-%d.txt", label, o.Seed))

	fmt.Fprintf(out, "seed %d FAILED (%s)\n  %s\n", o.Seed, o.Plan, headline(o.Failures[0]))
	if len(o.Events) > 0 {
		for _, line := range world.Excerpt(o.Events, o.Failures[0].Detail) {
			fmt.Fprintln(out, " ", line)
		}
	} else {
		fmt.Fprintln(out, o.Failures[0].Detail)
	}
	fmt.Fprintf(out, "  all %d failures and the whole history: %s\n", len(o.Failures), path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(whole.String()), 0o644)
}

func headline(f check.Failure) string {
	first, _, _ := strings.Cut(f.Detail, "\n")
	return fmt.Sprintf("%s: %s", f.Rule, first)
}

type totals struct {
	check.Counts
	seeds, failed               int
	simulated, underFaults, cpu time.Duration
	faults, uncovered           map[string]int
	incidents                   map[model.Incident]int
}

func (t *totals) add(o outcome) {
	if t.seeds++; t.seeds == 1 {
		t.faults, t.uncovered, t.incidents = map[string]int{}, map[string]int{}, map[model.Incident]int{}
	}
	t.failed += min(1, len(o.Failures))
	t.Add(o.Counts)
	t.simulated += o.Simulated
	t.underFaults += o.UnderFaults
	t.cpu += o.CPU
	for kind, n := range o.Faults {
		t.faults[kind] += n
	}
	for incident, n := range o.Incidents {
		t.incidents[incident] += n
	}
	for _, what := range o.Uncovered {
		t.uncovered[what]++
	}
}

// checkCoverage fails a run of many seeds in which something that the workload should do never happened, or that did
// little work. One seed has no such minimum, as its faults may leave it no time.
func (t *totals) checkCoverage() error {
	const many, updatesPerSeed = 50, 20 // under half of the mean
	if t.seeds >= many && t.Acked < updatesPerSeed*t.seeds {
		return fmt.Errorf("%d seeds had %d updates acknowledged; want at least %d a seed", t.seeds, t.Acked, updatesPerSeed)
	}
	for what, seeds := range t.uncovered {
		if seeds == t.seeds && seeds >= many {
			return fmt.Errorf("in all %d seeds, %s", seeds, what)
		}
	}
	return nil
}

func (t *totals) print(out io.Writer, took time.Duration) {
	fmt.Fprintf(out, "%d seeds, %d failed, in %v and %.3f core-seconds a seed\n",
		t.seeds, t.failed, took.Round(time.Second), t.cpu.Seconds()/float64(max(1, t.seeds)))
	fmt.Fprintf(out, "%.1f simulated hours, %.1f of them under faults\n", t.simulated.Hours(), t.underFaults.Hours())
	fmt.Fprintf(out, "%d grants, %d refusals, %d renewals, %d strays\n", t.Grants, t.Refusals, t.Renewals, t.Strays)
	fmt.Fprintf(out, "%d grants detached, %d of them to a lease that was used before\n", t.Detached, t.Reuses)
	fmt.Fprintf(out, "%d waits whose turn was judged, %d that outwaited a runner-up\n", t.Turns, t.Outwaited)
	fmt.Fprintf(out, "%d updates acknowledged, %d lost; the fence refused %d reads and %d writes\n",
		t.Acked, t.Lost, t.StaleReads, t.StaleWrites)
	fmt.Fprintf(out, "two holders at once: %d after an operator's delete, %d after a lease ended early, %d unexplained\n",
		t.OverlapsRemoved, t.OverlapsEarlyEnd, t.OverlapsUnexplained)
	printCounts(out, "faults", t.faults)
	printCounts(out, "in etcd", t.incidents)
}

func printCounts[K cmp.Ordered](out io.Writer, title string, counts map[K]int) {
	fmt.Fprintf(out, "%s:\n", title)
	for _, key := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintf(out, "%10d %v\n", counts[key], key)
	}
}
