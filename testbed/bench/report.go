package main

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// report prints a table for each section that has rows.
func report(e *env, all []row) {
	for s, write := range []func(*env, []row){
		rateSection: reportRates, againSection: reportRates, jobSection: reportJobs, hotSection: reportHot,
		waitSection: reportWaits,
	} {
		if rows := slices.DeleteFunc(slices.Clone(all), func(r row) bool { return r.section != section(s) }); len(rows) > 0 {
			write(e, rows)
		}
	}
}

func reportRates(e *env, rows []row) {
	other := string(rows[0].other())
	e.header("Work", "etcdlock /s", other+" /s", "etcdlock ms", other+" ms", "Ratio", "Goal", "Result")
	for _, r := range rows {
		a, b := r.outcomes[ours], r.outcomes[r.other()]
		var goal, result string
		if len(b) > 0 && r.goal > 0 {
			goal, result = fmt.Sprintf("%.3g", r.goal), verdict(r.ratio() >= r.goal)
		}
		e.row(r.title, a.rateCell(), b.rateCell(), a.latencyCell(), b.latencyCell(), r.ratioCell(ours), goal, result)
	}
	if floor := rows[0].outcomes[raw]; len(floor) > 0 {
		e.printf("\nRaw put + delete, 1 caller: %s a second, %s ms, which is %.2f times Mutex.\n",
			floor.rateCell(), floor.latencyCell(), floor.rate()/rows[0].outcomes[mutex].rate())
	}
}

func reportJobs(e *env, rows []row) {
	e.header("Job", "Calls /s", "Median / p99, ms", "Raft entries a call", "Ratio", "Goals")
	bySide(e, rows, func(r row, s side, total outcome) []string {
		return []string{r.outcomes[s].rateCell(), r.outcomes[s].latencyCell(), fixed(total.entriesPerStep(), 1), r.ratioCell(s)}
	})
}

func reportHot(e *env, rows []row) {
	e.header("Hot lock", "Hand-overs /s", "Worst wait, ms", "Grants /s", "Ratio", "Raft entries a grant", "a hand-over",
		"Least share", "Goals")
	bySide(e, rows, func(r row, s side, total outcome) []string {
		return []string{
			whole(total.handoverRate()), waitCell(total, 1), whole(total.rate()), r.ratioCell(s),
			fixed(total.entriesPerStep(), 1), fixed(total.entries/total.handovers, 1), fixed(r.outcomes[s].worstShare(), 2),
		}
	})
}

func reportWaits(e *env, rows []row) {
	e.header("Waiter", "Measured for", "Turns", "Median wait, ms", "Worst wait, ms", "Goal")
	bySide(e, rows, func(_ row, _ side, total outcome) []string {
		return []string{seconds(total.window()), whole(len(total.waits)), waitCell(total, 0.5), waitCell(total, 1)}
	})
}

// bySide prints a line for each side of each row. The last cell has the goals.
func bySide(e *env, rows []row, cells func(row, side, outcome) []string) {
	for _, r := range rows {
		for _, s := range []side{ours, r.other()} {
			if len(r.outcomes[s]) == 0 {
				continue
			}
			var goals []string
			if s == ours {
				goals = r.goals()
			}
			e.row(slices.Concat(
				[]string{r.title + ", " + string(s)}, cells(r, s, r.outcomes[s].total()), []string{strings.Join(goals, "; ")})...)
		}
	}
}

func (r row) goals() (goals []string) {
	total := r.outcomes[ours].total()
	add := func(format string, goal float64, met bool) {
		if goal > 0 {
			goals = append(goals, fmt.Sprintf(format, goal)+", "+verdict(met))
		}
	}
	if len(r.outcomes[r.other()]) > 0 {
		add("ratio %g", r.goal, r.ratio() >= r.goal)
	}
	add("%g entries", r.entriesGoal, total.entriesPerStep() <= r.entriesGoal)
	add("share %g", r.shareGoal, r.outcomes[ours].worstShare() >= r.shareGoal)
	if r.waitGoal > 0 {
		result := verdict(quantile(total.waits, 1) <= r.waitGoal)
		if total.window() < 2*r.waitGoal { // The window's end frees the lock, and so ends any wait.
			result = "too short to tell"
		}
		goals = append(goals, r.waitGoal.String()+", "+result)
	}
	return goals
}

func (r row) ratioCell(s side) string {
	if s != ours || len(r.outcomes[r.other()]) == 0 {
		return ""
	}
	return fixed(r.ratio(), 2)
}

func waitCell(o outcome, q float64) string { return whole(1000 * quantile(o.waits, q).Seconds()) }

func (o outcome) window() time.Duration { return time.Duration(o.seconds * float64(time.Second)) }

// worstShare is the least client's share in the worst round.
func (s series) worstShare() float64 {
	return slices.Min(pluck(s, func(o outcome) float64 { return leastShare(o.steps) }))
}
