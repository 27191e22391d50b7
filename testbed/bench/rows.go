package main

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// A section is one table of the report.
type section int

const (
	rateSection section = iota
	againSection
	jobSection
	hotSection
	waitSection
)

// A row is one comparison, with its outcomes so far. A goal of zero is none.
type row struct {
	id, title string
	section   section
	work      workload
	n         int
	beside    side // Mutex by default
	once      int  // if set, it is played in the first round alone, for as long as this many rounds

	goal        float64       // our rate over the other side's
	shareGoal   float64       // the least client's fraction of an even share
	entriesGoal float64       // the most raft entries for a step
	waitGoal    time.Duration // the worst wait

	outcomes map[side]series
}

func allRows() []row {
	return []row{
		{id: "cycle1", title: "Acquire + release, 1 caller", work: cycles, n: 1, goal: 0.95},
		{id: "cycle64", title: "Acquire + release, 64 callers", work: cycles, n: 64, goal: 2.5},
		{id: "cycle256", title: "Acquire + release, 256 callers", work: cycles, n: 256, goal: 3},
		{id: "refuse1", title: "Refusals, 1 caller", work: refusals(1), n: 1, goal: 1.6},
		{id: "refuse64", title: "Refusals, 64 callers", work: refusals(64), n: 64, goal: 3.5},
		{id: "refuse64same", title: "Refusals, 64 callers on one name", work: refusals(1), n: 64, once: 1},
		{id: "again", title: "One name again and again", section: againSection, work: cycles, n: 1, beside: try, goal: 1 / 1.05},
		{id: "transfer", title: "Transfers, 64 callers", section: jobSection, work: transfers(10_000), n: 64, goal: 2},
		{id: "slots1", title: "3 slots, 1 client", section: jobSection, work: slots, n: 1, once: 1, entriesGoal: 3},
		{id: "slots8", title: "3 slots, 8 clients", section: jobSection, work: slots, n: 8, once: 2},
		{id: "hot2", title: "2 clients", section: hotSection, work: hot, n: 2, goal: 10},
		{id: "hot8", title: "8 clients", section: hotSection, work: hot, n: 8, goal: 3, shareGoal: 0.5},
		{id: "hot32", title: "32 clients", section: hotSection, work: hot, n: 32, goal: 1},
		{id: "hot200", title: "200 clients", section: hotSection, work: hot, n: 200, once: 3, goal: 1, entriesGoal: 20},
		{id: "far", title: "A rival 40 ms away", section: waitSection, work: farRival, once: 4, waitGoal: 5 * time.Second},
		{id: "busy2", title: "All of 2 busy names", section: waitSection, work: busyNames, n: 2, once: 1},
		{id: "busy8", title: "All of 8 busy names", section: waitSection, work: busyNames, n: 8, once: 3},
	}
}

func (r row) other() side { return cmp.Or(r.beside, mutex) }

func (r row) ratio() float64 { return r.outcomes[ours].rate() / r.outcomes[r.other()].rate() }

// A series is one side's outcomes in one row, by round.
type series []outcome

func (s series) rate() float64 { return median(pluck(s, outcome.rate)) }

// total treats all rounds as one.
func (s series) total() outcome {
	total := outcome{steps: make([]int, len(s[0].steps))}
	for _, o := range s {
		for i, n := range o.steps {
			total.steps[i] += n
		}
		total.seconds += o.seconds
		total.latencies = append(total.latencies, o.latencies...)
		total.waits = append(total.waits, o.waits...)
		total.handovers += o.handovers
		total.entries += o.entries
	}
	return total
}

func (s series) rateCell() string {
	if len(s) == 0 {
		return ""
	}
	rates := pluck(s, outcome.rate)
	return fmt.Sprintf("%s (%s–%s)", whole(s.rate()), whole(slices.Min(rates)), whole(slices.Max(rates)))
}

func (s series) latencyCell() string {
	if len(s) == 0 {
		return ""
	}
	return medianAndP99(s.total().latencies)
}
