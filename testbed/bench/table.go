package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"
)

// A row is one comparison, with its outcomes so far.
type row struct {
	id, title string
	work      workload
	n         int
	goal      float64 // our rate over Mutex's; zero for none
	shareGoal float64 // the least client's fraction of an even share; zero for none
	outcomes  map[side]series
}

func allRows() []row {
	return []row{
		{id: "cycle1", title: "Acquire + release, 1 caller", work: cycles, n: 1, goal: 0.95},
		{id: "cycle64", title: "Acquire + release, 64 callers", work: cycles, n: 64, goal: 2},
		{id: "cycle256", title: "Acquire + release, 256 callers", work: cycles, n: 256, goal: 3},
		{id: "refuse1", title: "Refusals, 1 caller", work: refusals(1), n: 1, goal: 1.6},
		{id: "refuse64", title: "Refusals, 64 callers", work: refusals(64), n: 64, goal: 3.5},
		{id: "refuse64same", title: "Refusals, 64 callers on one name", work: refusals(1), n: 64},
		{id: "hot2", title: "Hot lock, 2 clients", work: hot, n: 2, goal: 10},
		{id: "hot8", title: "Hot lock, 8 clients", work: hot, n: 8, goal: 3, shareGoal: 0.5},
		{id: "hot32", title: "Hot lock, 32 clients", work: hot, n: 32, goal: 1},
	}
}

func (r row) ratio() float64 { return r.outcomes[ours].rate() / r.outcomes[mutex].rate() }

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

type table struct {
	rows, svg string
	oursOnly  bool
	rounds    int
	round     time.Duration
}

func (t *table) flags(fs *flag.FlagSet, _ *settings) {
	ids := pluck(allRows(), func(r row) string { return r.id })
	fs.StringVar(&t.rows, "rows", ".*", "`regexp` for the whole names of the rows to run: "+strings.Join(ids, " "))
	fs.StringVar(&t.svg, "svg", "", "write the chart to `file`")
	fs.BoolVar(&t.oursOnly, "ours", false, "run etcdlock alone, as for a profile")
	fs.IntVar(&t.rounds, "rounds", 5, "rounds for each row and side")
	// etcdlock renews its leases every 3 s, a cost that a shorter round would leave out.
	fs.DurationVar(&t.round, "round", 3*time.Second, "length of a round")
}

func (t *table) run(ctx context.Context, e *env) error {
	wanted, err := regexp.Compile("^(" + t.rows + ")$")
	if err != nil {
		return fmt.Errorf("-rows: %w", err)
	}
	rows := slices.DeleteFunc(allRows(), func(r row) bool { return !wanted.MatchString(r.id) })
	if len(rows) == 0 {
		return fmt.Errorf("-rows %q matches no row: -h lists them", t.rows)
	}
	if t.oursOnly && t.svg != "" {
		return errors.New("-svg draws ratios, and -ours leaves none")
	}
	if err := e.start(ctx); err != nil {
		return err
	}
	if err := profiled(e.profile, func() error { return t.play(ctx, e, rows) }); err != nil {
		return err
	}
	t.report(e, rows)
	reportHot(e, slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return !strings.HasPrefix(r.id, "hot") }))
	if t.svg == "" {
		return nil
	}
	return os.WriteFile(t.svg, chart(rows), 0o644)
}

// play spreads each row's rounds over the whole run, so that a slow minute of the machine's cannot spoil them all.
func (t *table) play(ctx context.Context, e *env, rows []row) error {
	for i := range rows {
		rows[i].outcomes = map[side]series{}
	}
	for round := range t.rounds {
		for i, r := range rows {
			sides := []side{ours, mutex}
			if t.oursOnly {
				sides = sides[:1]
			} else if r.id == "cycle1" {
				sides = append(sides, raw)
			}
			for j := range sides {
				s := sides[(round+i+j)%len(sides)]
				o, err := e.measure(ctx, s, r.work, r.n, t.round)
				if err != nil {
					return fmt.Errorf("%s, %s: %w", r.id, s, err)
				}
				r.outcomes[s] = append(r.outcomes[s], o)
				fmt.Fprintf(e.log, "round %d/%d  %-12s  %-8s  %7s/s\n", round+1, t.rounds, r.id, s, whole(o.rate()))
			}
		}
	}
	return nil
}

func (t *table) report(e *env, rows []row) {
	e.printf("- %s of %v for each side, in rotating order. Rates are the median round (slowest–fastest).\n",
		plural(t.rounds, "round"), t.round)
	e.printf("- Times are the median / p99 over all rounds; on the hot lock they cover wait, 1 ms held, and release.\n")
	e.header("Work", "etcdlock /s", "Mutex /s", "etcdlock ms", "Mutex ms", "Ratio", "Goal", "Result")
	for _, r := range rows {
		a, b := r.outcomes[ours], r.outcomes[mutex]
		var ratio, goal, result string
		if len(b) > 0 {
			ratio = fixed(r.ratio(), 2)
			if r.goal > 0 {
				goal, result = fixed(r.goal, -1), verdict(r.ratio() >= r.goal)
			}
		}
		e.row(r.title, a.rateCell(), b.rateCell(), a.latencyCell(), b.latencyCell(), ratio, goal, result)
	}
	if floor := rows[0].outcomes[raw]; len(floor) > 0 {
		e.printf("\nRaw put + delete, 1 caller: %s a second, %s ms, which is %.2f times Mutex.\n",
			floor.rateCell(), floor.latencyCell(), floor.rate()/rows[0].outcomes[mutex].rate())
	}
}

func reportHot(e *env, rows []row) {
	if len(rows) == 0 {
		return
	}
	e.header("Hot lock, all rounds", "Grants /s", "Hand-overs /s", "Raft entries per grant", "per hand-over",
		"Least share", "in the worst round", "Goal for that")
	for _, r := range rows {
		for _, s := range []side{ours, mutex} {
			if len(r.outcomes[s]) == 0 {
				continue
			}
			o, goal := r.outcomes[s].total(), ""
			worst := slices.Min(pluck(r.outcomes[s], func(o outcome) float64 { return leastShare(o.steps) }))
			if s == ours && r.shareGoal > 0 {
				goal = fixed(r.shareGoal, -1) + ", " + verdict(worst >= r.shareGoal)
			}
			e.row(fmt.Sprintf("%d clients, %s", r.n, s), whole(o.rate()), whole(o.handovers/o.seconds),
				fixed(o.entries/float64(sum(o.steps)), 1), fixed(o.entries/o.handovers, 1),
				fixed(leastShare(o.steps), 2), fixed(worst, 2), goal)
		}
	}
	e.printf("\nA hand-over is a grant to another client than the last. The least share is a fraction of an even one.\n")
	e.printf("Each holder checked that it was alone.\n")
}
