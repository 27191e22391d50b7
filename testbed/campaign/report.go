package main

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/check"
	"github.com/etcdlock/etcdlock/testbed/campaign/schedule"
)

// A result is how a run went.
type result struct {
	plan
	check.Report
	faults map[schedule.Kind]int // those that were carried out
	err    error                 // the run itself broke down
	tries  int
	kept   string // the folder of its files
}

func (r result) passed() bool {
	return r.err == nil && !r.missed() && (len(r.mustBreak) > 0 || len(r.Failures) == 0)
}

// missed reports whether a rule held that the run was to break.
func (r result) missed() bool {
	return r.err == nil && slices.ContainsFunc(r.mustBreak, func(rule check.Rule) bool {
		return !slices.ContainsFunc(r.Failures, func(f check.Failure) bool { return f.Rule == rule })
	})
}

func (r result) String() string {
	verdict := "ok"
	switch {
	case r.missed():
		verdict = "MISSED"
	case !r.passed():
		verdict = "FAIL"
	case len(r.mustBreak) > 0:
		verdict = "caught"
	}
	var b strings.Builder
	fmt.Fprintf(&b, "%-6s %v: ", verdict, r.plan)
	if r.tries > 1 {
		fmt.Fprintf(&b, "try %d: ", r.tries)
	}
	if r.err != nil {
		fmt.Fprintf(&b, "broke down: %v\n", r.err)
	} else {
		fmt.Fprintf(&b, "%d grants, %d updates, %d lost, %d stale writes refused, overlaps %s\n",
			r.Grants, r.Acked, r.Lost, r.StaleWrites, overlaps(r.Counts))
	}
	byRule := map[check.Rule][]string{}
	for _, f := range r.Failures {
		byRule[f.Rule] = append(byRule[f.Rule], f.Detail)
	}
	for _, rule := range slices.Sorted(maps.Keys(byRule)) {
		fmt.Fprintf(&b, "       %s, 1 of %d: %s\n", rule, len(byRule[rule]), byRule[rule][0])
	}
	if r.kept != "" {
		fmt.Fprintf(&b, "       kept in %s\n", r.kept)
	}
	return b.String()
}

func overlaps(c check.Counts) string {
	return fmt.Sprintf("%d after a removal, %d after an early lease end, %d unexplained",
		c.OverlapsRemoved, c.OverlapsEarlyEnd, c.OverlapsUnexplained)
}

// totals sums up the runs of the library as it is.
type totals struct {
	mu           sync.Mutex
	runs, failed int
	seeds        int
	length       time.Duration
	counts       check.Counts
	faults       map[schedule.Kind]int
}

func (t *totals) add(w io.Writer, r result) {
	t.mu.Lock()
	defer t.mu.Unlock()
	fmt.Fprint(w, r)
	t.runs++
	if !r.passed() {
		t.failed++
	}
	if len(r.mustBreak) > 0 || r.err != nil {
		return
	}
	t.seeds++
	t.length += r.length
	t.counts.Add(r.Counts)
	if t.faults == nil {
		t.faults = map[schedule.Kind]int{}
	}
	for kind, n := range r.faults {
		t.faults[kind] += n
	}
}

// print returns an error if a run failed.
func (t *totals) print(w io.Writer) error {
	var faults []string
	for _, kind := range slices.Sorted(maps.Keys(t.faults)) {
		faults = append(faults, fmt.Sprintf("%s %d", kind, t.faults[kind]))
	}
	c := t.counts
	fmt.Fprintf(w, "\nminutes   %.1f under faults\nseeds     %d\n", t.length.Minutes(), t.seeds)
	fmt.Fprintf(w, "calls     %d grants, %d refusals, %d renewals, %d releases\n", c.Grants, c.Refusals, c.Renewals, c.Releases)
	fmt.Fprintf(w, "etcd      %d batches, %d pairs of locks on one lease, %d stray records, %d leases ended early under a record\n",
		c.Batches, c.Sharings, c.Strays, c.EarlyEnds)
	fmt.Fprintf(w, "options   %d waits run out, %d minimum holds, %d grants detached, %d notes seen, %d states observed\n",
		c.WaitsRunOut, c.MinHolds, c.Detached, c.Notes, c.Observed)
	fmt.Fprintf(w, "updates   %d acknowledged, %d lost; %d transfers\n", c.Acked, c.Lost, c.Transfers)
	fmt.Fprintf(w, "fence     %d stale writes and %d stale reads refused\n", c.StaleWrites, c.StaleReads)
	fmt.Fprintf(w, "overlaps  %s\nfaults    %s\n", overlaps(c), strings.Join(faults, ", "))
	if t.failed > 0 {
		return fmt.Errorf("%d of %d runs failed", t.failed, t.runs)
	}
	return nil
}
