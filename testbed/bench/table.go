package main

import (
	"context"
	"flag"
	"fmt"
	"strings"
	"time"
)

type table struct {
	rows     string
	oursOnly bool
	rounds   int
	round    time.Duration
}

func (t *table) flags(fs *flag.FlagSet) {
	ids := pluck(allRows(), func(r row) string { return r.id })
	fs.StringVar(&t.rows, "rows", ".*", "`regexp` for the whole names of the rows to run: "+strings.Join(ids, " "))
	fs.BoolVar(&t.oursOnly, "ours", false, "run etcdlock alone, as for a profile")
	fs.IntVar(&t.rounds, "rounds", 3, "rounds for each row and side")
	// etcdlock renews its leases every 3 s, a cost that a shorter round would leave out.
	fs.DurationVar(&t.round, "round", 3*time.Second, "length of a round")
}

func (t *table) run(ctx context.Context, e *env) error {
	rows, err := matching(t.rows, allRows(), func(r row) string { return r.id })
	if err != nil {
		return err
	}
	if err := e.start(ctx); err != nil {
		return err
	}
	if err := profiled(e.profile, func() error { return t.play(ctx, e, rows) }); err != nil {
		return err
	}
	e.printf("- %s of %v for each side, in rotating order.\n", plural(t.rounds, "round"), t.round)
	report(e, rows)
	return nil
}

// play spreads each row's rounds over the whole run, so that a slow minute of the machine's cannot spoil them all.
func (t *table) play(ctx context.Context, e *env, rows []row) error {
	for i := range rows {
		rows[i].outcomes = map[side]series{}
	}
	for round := range t.rounds {
		for i, r := range rows {
			if r.once > 0 && round > 0 {
				continue
			}
			sides := []side{ours, mutex}
			if t.oursOnly {
				sides = sides[:1]
			} else if r.bare != nil {
				sides = append(sides, bare)
			}
			for j := range sides {
				s, work := sides[(round+i+j)%len(sides)], r.work
				if s == bare {
					work = r.bare
				}
				o, err := e.measure(ctx, s, work, r.n, time.Duration(max(r.once, 1))*t.round)
				if err != nil {
					return fmt.Errorf("%s, %s: %w", r.id, s, err)
				}
				r.outcomes[s] = append(r.outcomes[s], o)
				fmt.Fprintf(e.log, "round %d/%d  %-12s  %-10s  %7s/s\n", round+1, t.rounds, r.id, s, whole(o.rate()))
			}
		}
	}
	return nil
}
