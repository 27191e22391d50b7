package main

import (
	"context"
	"flag"
	"fmt"
	"time"
)

// The goals for holding 10,000 locks.
const (
	coresGoal = 0.03
	rssGoal   = 10 * kib // for each lock
)

type hold struct{ holdOrder }

func (h *hold) flags(fs *flag.FlagSet) {
	fs.IntVar(&h.Locks, "locks", 10_000, "how many locks to hold")
	fs.IntVar(&h.Periods, "periods", 5, "renewal periods to measure")
}

func (h *hold) run(ctx context.Context, e *env) error {
	if err := e.start(ctx); err != nil {
		return err
	}
	h.Endpoints, h.Way, h.Profile = e.cluster.Endpoints(), byAcquire, e.profile
	e.printf("- One Client in a process of its own, measured over %s of %v.\n", plural(h.Periods, "renewal period"), h.period())
	ctx, cancel := context.WithTimeout(ctx, time.Duration(h.Periods)*h.period()+patience)
	defer cancel()
	holder, report, err := startHolder(ctx, h.holdOrder, e.log)
	if err != nil {
		return err
	}
	if err := holder.Kill(); err != nil {
		return err
	}
	n := float64(h.Locks)
	e.header("Locks", "Lost", "Share of a core", "Heap and stacks a lock", "RSS a lock", "Goals")
	e.row(whole(n), whole(report.Lost), fixed(100*report.Cores, 1)+"%", fixed(report.Live/n/kib, 1)+" KiB",
		fixed(report.RSS/n/kib, 1)+" KiB", fmt.Sprintf("%g%%, %s; %d KiB, %s",
			100*coresGoal, verdict(report.Cores < coresGoal), rssGoal/kib, verdict(report.RSS/n < rssGoal)))
	if report.Lost > 0 {
		return fmt.Errorf("%d of %d locks were lost", report.Lost, h.Locks)
	}
	return nil
}
