package main

import "time"

// A section is one table of the report.
type section int

const (
	rateSection section = iota
	hotSection
)

// A row is one comparison, with its outcomes so far. A goal of zero is none.
type row struct {
	id      string
	section section
	work    workload
	bare    workload // the same work with no library, if that is measured
	n       int
	once    int // if set, it is played in the first round alone, for as long as this many rounds

	ratioGoal   float64       // our rate over Mutex's
	entriesGoal float64       // the most raft entries for a call
	waitGoal    time.Duration // the worst wait
	waitFactor  int           // raises waitGoal to this many times Mutex's worst wait

	outcomes map[side]series
}

func allRows() []row {
	const ms, s = time.Millisecond, time.Second
	return []row{
		{id: "cycle1", work: cycles, bare: bareCycles, n: 1, ratioGoal: 0.9},
		{id: "cycle64", work: cycles, bare: bareCycles, n: 64, ratioGoal: 2.2},
		{id: "cycle256", work: cycles, bare: bareCycles, n: 256, ratioGoal: 2.7},
		{id: "hot2-1ms", section: hotSection, work: hot(ms), n: 2, ratioGoal: 4, waitGoal: 250 * ms},
		{id: "hot8-1ms", section: hotSection, work: hot(ms), n: 8, ratioGoal: 2, waitGoal: 500 * ms},
		{id: "hot32-1ms", section: hotSection, work: hot(ms), n: 32, ratioGoal: 0.8, waitGoal: s, waitFactor: 3},
		{id: "hot200-1ms", section: hotSection, work: hot(ms), n: 200, once: 3, ratioGoal: 0.8, waitGoal: s, waitFactor: 3, entriesGoal: 8},
		{id: "hot2-20ms", section: hotSection, work: hot(20 * ms), n: 2, once: 1, waitGoal: 250 * ms},
		{id: "hot8-20ms", section: hotSection, work: hot(20 * ms), n: 8, once: 1, waitGoal: 500 * ms},
		{id: "hot32-20ms", section: hotSection, work: hot(20 * ms), n: 32, once: 2, waitGoal: s, waitFactor: 3},
		{id: "hot200-20ms", section: hotSection, work: hot(20 * ms), n: 200, once: 6, waitGoal: s, waitFactor: 3, entriesGoal: 8},
	}
}

// ratio is a side's rate as a multiple of Mutex's. For a hot name only hand-overs count.
func (r row) ratio(s side) float64 {
	if r.section == hotSection {
		return r.outcomes[s].total().handoverRate() / r.outcomes[mutex].total().handoverRate()
	}
	return r.outcomes[s].rate() / r.outcomes[mutex].rate()
}

// A series is one side's outcomes in one row, by round.
type series []outcome

func (s series) rate() float64 { return median(pluck(s, outcome.rate)) }

// total treats all rounds as one.
func (s series) total() (total outcome) {
	for _, o := range s {
		total.calls += o.calls
		total.seconds += o.seconds
		total.latencies = append(total.latencies, o.latencies...)
		total.waits = append(total.waits, o.waits...)
		total.handovers += o.handovers
		total.entries += o.entries
	}
	return total
}
