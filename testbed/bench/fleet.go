package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

var errMissed = errors.New("missed its requirement")

type fleet struct {
	rows, versions, svg string
	members, detached   counts
	oursOnly            bool
	config              etcdlock.Config // the zero value, except in tests
}

func (f *fleet) flags(fs *flag.FlagSet) {
	f.members, f.detached = counts{1}, counts{400}
	ids := pluck(f.allRows(), fleetRow.id)
	fs.StringVar(&f.rows, "rows", ".*", "`regexp` for the whole names of the rows to run: "+strings.Join(ids, " "))
	fs.StringVar(&f.versions, "etcd", string(cluster.V37), fmt.Sprint("all, or a `list` from ", cluster.Versions()))
	fs.Var(&f.members, "members", "`list` of cluster sizes: 1, 3 or 1,3")
	fs.Var(&f.detached, "detached", "`list` of how many detached grants expire together, with a row for each")
	fs.StringVar(&f.svg, "svg", "", "write a chart of the last cluster's faults, by Acquire and by Mutex, to `file`")
	fs.BoolVar(&f.oursOnly, "ours", false, "run Mutex only where a verdict needs it")
}

func (f *fleet) run(ctx context.Context, e *env) error {
	rows, err := matching(f.rows, f.allRows(), fleetRow.id)
	if err != nil {
		return err
	}
	if f.oursOnly && f.svg != "" {
		return errors.New("-svg draws both sides, and -ours leaves one")
	}
	clusters, err := f.clusters()
	if err != nil {
		return err
	}
	e.introduce()
	var faults error
	for _, cfg := range clusters {
		title := fmt.Sprintf("etcd %s, %s", cfg.Version, plural(cfg.Members, "member"))
		e.printf("\n### %s\n", title)
		err := f.compare(ctx, e, cfg, rows)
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
			clusters = append(clusters, cluster.Config{Version: version, Members: members})
		}
	}
	return clusters, nil
}

// compare prints each row as it ends. Mutex runs once for each scenario, just before our first way through it.
func (f *fleet) compare(ctx context.Context, e *env, cfg cluster.Config, rows []fleetRow) (faults error) {
	e.header(fleetColumns...)
	var panels []panel
	baselines := map[*scenario]*fleetOutcome{}
	for _, r := range rows {
		if baselines[r.scenario] == nil && (r.mutex == judgedByMutex || r.mutex == compared && !f.oursOnly) {
			o, err := f.runRow(ctx, e, cfg, fleetRow{r.scenario, byMutex}, nil)
			baselines[r.scenario], faults = &o, errors.Join(faults, err)
		}
		o, err := f.runRow(ctx, e, cfg, r, baselines[r.scenario])
		if faults = errors.Join(faults, err); ctx.Err() != nil {
			break
		}
		if r.way == byAcquire && r.title != "" && o.baseline != nil {
			panels = append(panels, panel{r.title, o.deciles, o.baseline.deciles})
		}
	}
	if f.svg != "" {
		faults = errors.Join(faults, os.WriteFile(f.svg, chart(panels), 0o644))
	}
	return faults
}

// runRow plays a row and prints it. Mutex's rows are not judged.
func (f *fleet) runRow(ctx context.Context, e *env, cfg cluster.Config, r fleetRow, baseline *fleetOutcome) (fleetOutcome, error) {
	var profile string
	if e.profile != "" && r.way != byMutex {
		profile = e.profile + "." + r.id()
	}
	began := time.Now()
	t := &trial{fleetRow: r, config: f.config, log: e.log}
	o, err := t.run(ctx, cfg, profile)
	o.baseline = baseline
	fmt.Fprintf(e.log, "%s, %v: %s\n", r.id(), time.Since(began).Round(time.Second), o.timeline)
	cells, result := make([]string, len(fleetColumns)-2), ""
	if o.calls > 0 {
		cells = o.cells()
	}
	if err != nil {
		result, err = "**error**", fmt.Errorf("%s: %w", r.id(), err)
	} else if r.way != byMutex {
		missed := strings.Join(o.missed(r.requires), ", ")
		if result = verdict(missed == ""); missed != "" {
			result, err = result+": "+missed, fmt.Errorf("%s %w: %s", r.id(), errMissed, missed)
		}
	}
	e.row(slices.Concat([]string{"`" + r.id() + "`"}, cells, []string{result})...)
	return o, err
}
