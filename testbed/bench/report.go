package main

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// report prints a table for each section that has rows.
func report(e *env, all []row) {
	for s, write := range []func(*env, []row){rateSection: reportRates, hotSection: reportHot} {
		if rows := slices.DeleteFunc(slices.Clone(all), func(r row) bool { return r.section != section(s) }); len(rows) > 0 {
			write(e, rows)
		}
	}
}

func reportRates(e *env, rows []row) {
	e.header("Row", "etcdlock /s", "Mutex /s", "Ratio", "Bare ratio", "Median / p99, ms", "Raft entries a call", "Goal")
	for _, r := range rows {
		e.row("`"+r.id+"`", r.outcomes[ours].rateCell(), r.outcomes[mutex].rateCell(), r.ratioCell(ours), r.ratioCell(bare),
			r.pair(func(o outcome) string { return medianAndP99(o.latencies) }),
			r.pair(func(o outcome) string { return fixed(o.entriesPerCall(), 2) }), r.goals())
	}
}

func reportHot(e *env, rows []row) {
	e.header("Row", "Hand-overs /s", "Ratio", "Worst wait, ms", "Raft entries a grant", "Goals")
	for _, r := range rows {
		e.row("`"+r.id+"`", r.pair(func(o outcome) string { return whole(o.handoverRate()) }), r.ratioCell(ours),
			r.pair(worstWait), r.pair(func(o outcome) string { return fixed(o.entriesPerCall(), 1) }), r.goals())
	}
}

// pair gives a figure of all our rounds together, with Mutex's in brackets.
func (r row) pair(figure func(outcome) string) string {
	cell := figure(r.outcomes[ours].total())
	if theirs := r.outcomes[mutex]; len(theirs) > 0 {
		cell += " (" + figure(theirs.total()) + ")"
	}
	return cell
}

// goals leaves out those that depend on Mutex if it did not run.
func (r row) goals() string {
	var goals []string
	total, compared := r.outcomes[ours].total(), len(r.outcomes[mutex]) > 0
	if r.ratioGoal > 0 && compared {
		goals = append(goals, fmt.Sprintf("ratio %g, %s", r.ratioGoal, verdict(r.ratio(ours) >= r.ratioGoal)))
	}
	if r.waitGoal > 0 && (compared || r.waitFactor == 0) {
		limit := r.waitGoal
		if compared {
			limit = max(limit, time.Duration(r.waitFactor)*quantile(r.outcomes[mutex].total().waits, 1))
		}
		met := quantile(total.waits, 1) <= limit
		result := verdict(met)
		if met && r.outcomes[ours][0].seconds < limit.Seconds() { // The end of a round ends any wait.
			result = "too short to tell"
		}
		goals = append(goals, fmt.Sprintf("wait %v, %s", limit.Round(time.Millisecond), result))
	}
	if r.entriesGoal > 0 {
		goals = append(goals, fmt.Sprintf("%g entries, %s", r.entriesGoal, verdict(total.entriesPerCall() <= r.entriesGoal)))
	}
	return strings.Join(goals, "; ")
}

func (r row) ratioCell(s side) string {
	if len(r.outcomes[s]) == 0 || len(r.outcomes[mutex]) == 0 {
		return ""
	}
	return fixed(r.ratio(s), 2)
}

func (s series) rateCell() string {
	if len(s) == 0 {
		return ""
	}
	rates := pluck(s, outcome.rate)
	if len(rates) == 1 {
		return whole(rates[0])
	}
	return fmt.Sprintf("%s (%s–%s)", whole(s.rate()), whole(slices.Min(rates)), whole(slices.Max(rates)))
}

func worstWait(o outcome) string { return whole(1000 * quantile(o.waits, 1).Seconds()) }
