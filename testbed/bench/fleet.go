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

	"golang.org/x/sync/errgroup"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const (
	plannedRate  = 116 // ten million locks a day
	maxLeaseEnds = 10  // a second, without a fault
	rareRow      = "rare"
)

var errMissed = errors.New("missed its requirement")

// A scenario is a load, and at most one fault.
type scenario struct {
	clients, rate int
	pause         time.Duration // of every member
	dying         int           // locks of a process that is killed
	waiters       int           // on a name each, and on a fast disk
	recovery      time.Duration // how long after the fault calls may take to be normal
}

func (s scenario) faultless() bool { return s.pause == 0 && s.dying == 0 && s.waiters == 0 }

func (s scenario) title() string {
	if s.dying > 0 {
		return fmt.Sprintf("%s a second; a process with %s locks is killed", whole(s.rate), whole(s.dying))
	}
	return fmt.Sprintf("%s a second; etcd pauses for %v s", whole(s.rate), s.pause.Seconds())
}

// A fleetRow is a scenario, our way through it, and what must hold.
type fleetRow struct {
	id string
	scenario
	way      way
	requires []requirement
}

func (f *fleet) allRows() []fleetRow {
	const s = time.Second
	var (
		crowd    = scenario{clients: 1000, rate: plannedRate}
		pause3   = scenario{clients: 100, rate: plannedRate, pause: 3 * s, recovery: 10 * s}
		pause15  = scenario{clients: 100, rate: plannedRate, pause: 15 * s, recovery: 20 * s}
		peak     = scenario{clients: 100, rate: 10 * plannedRate, pause: 3 * s, recovery: 25 * s}
		death    = scenario{clients: 100, rate: plannedRate, dying: 10_000, recovery: 2 * f.ttl}
		waiting  = scenario{clients: 10, rate: 10, waiters: 50_000, recovery: 60 * s}
		calm     = []requirement{noLockLost, noCallFailed, fewLeaseEnds}
		recovers = []requirement{noLockLost, normalInTime}
		unharmed = []requirement{noLockLost, noCallFailed, noWriteFailed}
		freed    = append([]requirement{freeInTime}, unharmed...)
	)
	rows := []fleetRow{
		{"crowd-acquire", crowd, byAcquire, calm},
		{"crowd-do", crowd, byDo, calm},
		{"pause3-acquire", pause3, byAcquire, recovers},
		{"pause3-do", pause3, byDo, recovers},
		{"pause15-acquire", pause15, byAcquire, []requirement{normalInTime}},
		{"pause15-do", pause15, byDo, []requirement{normalInTime}},
		{"peak-do", peak, byDo, recovers},
		{"peak-acquire", peak, byAcquire, []requirement{noLockLost}},
		{"death-do", death, byDo, freed},
	}
	for _, death.dying = range f.detachable {
		rows = append(rows, fleetRow{"death-acquire", death, byAcquire, unharmed})
	}
	return append(rows, fleetRow{"waiters", waiting, byDo, []requirement{allServed, noLockLost}})
}

type fleet struct {
	rows, versions, svg    string
	members, detachable    counts
	oursOnly               bool
	delay, ttl, steady     time.Duration
	hold, timeout, rareGap time.Duration
}

func (f *fleet) flags(fs *flag.FlagSet, _ *settings) {
	f.members, f.detachable = counts{1}, counts{400}
	ids := append(pluck(f.allRows(), func(r fleetRow) string { return r.id }), rareRow)
	fs.StringVar(&f.rows, "rows", ".*", "`regexp` for the whole names of the rows to run: "+strings.Join(ids, " "))
	fs.StringVar(&f.versions, "etcd", string(cluster.V37), fmt.Sprint("all, or a `list` from ", cluster.Versions()))
	fs.Var(&f.members, "members", "`list` of cluster sizes: 1, 3 or 1,3")
	fs.Var(&f.detachable, "detachable", "`list` of how many locks the process of death-acquire has")
	fs.StringVar(&f.svg, "svg", "", "write a chart of the last cluster's faults, by Do and by Mutex, to `file`")
	fs.BoolVar(&f.oursOnly, "ours", false, "run etcdlock alone")
	fs.DurationVar(&f.delay, "delay", 5*time.Millisecond, "added to each fdatasync")
	fs.DurationVar(&f.ttl, "ttl", 10*time.Second, "of locks and sessions")
	fs.DurationVar(&f.steady, "steady", 8*time.Second, "time measured before a fault; a crowd gets three times that")
	fs.DurationVar(&f.hold, "hold", 20*time.Millisecond, "how long each call holds its lock")
	fs.DurationVar(&f.timeout, "timeout", 10*time.Second, "deadline of each call")
	fs.DurationVar(&f.rareGap, "gap", time.Minute, "time between the rare caller's calls")
}

func (f *fleet) run(ctx context.Context, e *env) error {
	wanted, err := regexp.Compile("^(" + f.rows + ")$")
	if err != nil {
		return fmt.Errorf("-rows: %w", err)
	}
	rows := slices.DeleteFunc(f.allRows(), func(r fleetRow) bool { return !wanted.MatchString(r.id) })
	rare := wanted.MatchString(rareRow)
	if len(rows) == 0 && !rare {
		return fmt.Errorf("-rows %q matches no row: -h lists them", f.rows)
	}
	if f.oursOnly && f.svg != "" {
		return errors.New("-svg draws both sides, and -ours leaves one")
	}
	clusters, err := f.clusters()
	if err != nil {
		return err
	}
	e.introduce()
	e.printf("- %v added to each fdatasync. TTL %v. A call holds its lock for %v, and has %v.\n",
		f.delay, f.ttl, f.hold, f.timeout)
	var faults error
	for _, cfg := range clusters {
		title := fmt.Sprintf("etcd %s, %s", cfg.Version, plural(cfg.Members, "member"))
		e.printf("\n### %s\n", title)
		var rareCalls rareOutcome
		var aside errgroup.Group // the rare caller is idle, so its minute passes beside the other rows
		if rare {
			aside.Go(func() (err error) { rareCalls, err = f.playRare(ctx, cfg); return err })
		}
		err := f.compare(ctx, e, cfg, rows)
		if rareErr := aside.Wait(); rareErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", rareRow, rareErr))
		} else if rare {
			err = errors.Join(err, rareCalls.report(e))
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			faults = errors.Join(faults, fmt.Errorf("%s:\n%w", title, err))
		}
	}
	return faults
}

func (f *fleet) clusters() (clusters []cluster.Config, _ error) {
	versions := cluster.Versions()
	if f.versions != "all" {
		versions = pluck(strings.Split(f.versions, ","), func(v string) cluster.Version { return cluster.Version(v) })
	}
	for _, version := range versions {
		if !slices.Contains(cluster.Versions(), version) {
			return nil, fmt.Errorf("unknown etcd version %q: want all, or some of %v", version, cluster.Versions())
		}
		for _, members := range f.members {
			if members != 1 && members != 3 {
				return nil, fmt.Errorf("a cluster has 1 or 3 members, not %d", members)
			}
			clusters = append(clusters, cluster.Config{Version: version, Members: members, Slowable: true})
		}
	}
	return clusters, nil
}

// compare prints each row as it ends. Mutex runs once for each scenario, just before our first way through it.
func (f *fleet) compare(ctx context.Context, e *env, cfg cluster.Config, rows []fleetRow) (faults error) {
	if len(rows) > 0 {
		e.header("Row", "Locks lost", "Calls failed", "Lease ends /s", "Normal after", "Median / p99, ms", "over Mutex's",
			"Other's writes failed", "Worst write", "Note", "Result")
	}
	var panels []panel
	baselines := map[scenario]fleetOutcome{}
	for _, r := range rows {
		baseline, known := baselines[r.scenario]
		if !known && !f.oursOnly && r.id != "death-acquire" { // Mutex has no lease for each lock
			name, _, _ := strings.Cut(r.id, "-")
			var err error
			baseline, err = f.runRow(ctx, e, cfg, fleetRow{id: name + "-mutex", scenario: r.scenario, way: byMutex}, baseline)
			baselines[r.scenario], faults = baseline, errors.Join(faults, err)
		}
		o, err := f.runRow(ctx, e, cfg, r, baseline)
		if faults = errors.Join(faults, err); ctx.Err() != nil {
			break
		}
		if r.way == byDo && (r.pause > 0 || r.dying > 0) {
			panels = append(panels, panel{r.title(), o.deciles, baseline.deciles})
		}
	}
	if f.svg != "" {
		faults = errors.Join(faults, os.WriteFile(f.svg, chart(panels), 0o644))
	}
	return faults
}

func (f *fleet) runRow(ctx context.Context, e *env, cfg cluster.Config, r fleetRow, baseline fleetOutcome,
) (o fleetOutcome, err error) {
	var profile string
	if e.profile != "" && r.way != byMutex {
		profile = fmt.Sprintf("%s.%s", e.profile, r.id)
	}
	began := time.Now()
	t := &trial{fleet: f, scenario: r.scenario, way: r.way, log: e.log}
	if o, err = t.run(ctx, cfg, profile); err != nil {
		e.row(r.id, "", "", "", "", "", "", "", "", "", "**error**")
		return fleetOutcome{}, fmt.Errorf("%s: %w", r.id, err)
	}
	fmt.Fprintf(e.log, "%s, %v: %s\n", r.id, time.Since(began).Round(time.Second), o.timeline)
	var result string
	if missed := o.missed(r.requires); len(missed) > 0 {
		result = verdict(false) + ": " + strings.Join(missed, ", ")
		err = fmt.Errorf("%s %w: %s", r.id, errMissed, strings.Join(missed, ", "))
	} else if len(r.requires) > 0 {
		result = verdict(true)
	}
	e.row(slices.Concat([]string{r.id}, o.cells(baseline), []string{result})...)
	return o, err
}
