// Campaign runs workers that lock, read, pause and write against real etcd processes while a seeded schedule breaks
// things, and then checks what happened. See README.md. It needs Linux and the go command, and runs inside the
// testbed module:
//
//	go run ./campaign -seeds 1-6 -duration 1m
//	go run ./campaign -can-fail
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/defect"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// Plans and schedules are made beforehand, so a slip of the finger must not ask for billions.
const (
	maxSeeds  = 10_000
	maxLength = 24 * time.Hour
)

type options struct {
	plans    []plan
	parallel int
	out      string
	keep     bool
	race     bool
}

func main() {
	opts, err := parse(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "campaign:", err)
		os.Exit(2)
	}
	if err := campaign(opts); err != nil {
		fmt.Fprintln(os.Stderr, "campaign:", err)
		os.Exit(1)
	}
}

func parse(args []string) (options, error) {
	var opts options
	flags := flag.NewFlagSet("campaign", flag.ContinueOnError)
	seeds := flags.String("seeds", "1-6", "a seed or a range; each is one run, and picks its version, profile and auth")
	length := flags.Duration("duration", time.Minute, "how long each run is under faults")
	versionList := flags.String("versions", "3.5,3.6,3.7", "etcd servers")
	profileList := flags.String("profiles", "defaults,jepsen", "defaults: 10 s leases; jepsen: 2 s, and a pause every 5 s")
	authList := flags.String("auth", "none,passwords", "how workers log in")
	canFail := flags.Bool("can-fail", false, "show that the checks catch a missing fence and seeded defects")
	flags.IntVar(&opts.parallel, "parallel", 3, "how many runs go at once")
	flags.StringVar(&opts.out, "out", "out", "the folder for the histories, logs and pictures of failed runs")
	flags.BoolVar(&opts.keep, "keep", false, "keep those of the other runs too")
	flags.BoolVar(&opts.race, "race", false, "build the workers with the race detector")
	if err := flags.Parse(args); err != nil {
		return opts, err
	}
	switch {
	case flags.NArg() > 0:
		return opts, fmt.Errorf("%q is not a flag; see -help", flags.Arg(0))
	case *length <= 0 || *length > maxLength:
		return opts, fmt.Errorf("-duration is %v; want above zero, and at most %v", *length, maxLength)
	case opts.parallel < 1:
		return opts, fmt.Errorf("-parallel is %d; want at least 1", opts.parallel)
	case opts.out == "":
		return opts, errors.New("-out is empty; want a folder")
	}
	first, last, err := parseSeeds(*seeds)
	if err != nil {
		return opts, err
	}
	versions, err := choose(*versionList, cluster.Versions(), func(v cluster.Version) string {
		return string(v[1:strings.LastIndex(string(v), ".")])
	})
	if err != nil {
		return opts, fmt.Errorf("-versions: %w", err)
	}
	profiles, err := choose(*profileList, []profile{defaults, jepsen}, func(p profile) string { return p.name })
	if err != nil {
		return opts, fmt.Errorf("-profiles: %w", err)
	}
	passwords, err := choose(*authList, []bool{false, true}, func(on bool) string {
		return map[bool]string{false: "none", true: "passwords"}[on]
	})
	if err != nil {
		return opts, fmt.Errorf("-auth: %w", err)
	}
	if *canFail {
		given := map[string]bool{}
		flags.Visit(func(f *flag.Flag) { given[f.Name] = true })
		if given["seeds"] && first < last || given["versions"] && len(versions) > 1 || given["profiles"] || given["auth"] {
			return opts, errors.New("-can-fail takes one seed and one version, and has a profile of its own, without -auth")
		}
		opts.plans = canFailPlans(first, versions[len(versions)-1], *length)
		return opts, nil
	}
	for seed := first; seed <= last; seed++ {
		opts.plans = append(opts.plans, plan{
			seed: seed, length: *length,
			version: versions[seed%len(versions)], profile: profiles[seed/len(versions)%len(profiles)],
			// Three seeds in a row hold both kinds, and twelve hold every combination.
			passwords: passwords[(seed%len(versions)+seed/len(versions)/len(profiles))%len(passwords)],
		})
	}
	return opts, nil
}

func parseSeeds(s string) (first, last int, err error) {
	from, to, isRange := strings.Cut(s, "-")
	if !isRange {
		to = from
	}
	a, errFrom := strconv.ParseUint(from, 10, 31)
	b, errTo := strconv.ParseUint(to, 10, 31)
	if errFrom != nil || errTo != nil || a > b {
		return 0, 0, fmt.Errorf("-seeds is %q; want a number, or a range such as 1-20", s)
	}
	if b-a >= maxSeeds {
		return 0, 0, fmt.Errorf("-seeds is %q; want at most %d of them", s, maxSeeds)
	}
	return int(a), int(b), nil
}

// choose returns the items that a list with commas names.
func choose[T any](list string, items []T, name func(T) string) ([]T, error) {
	var names []string
	for _, item := range items {
		names = append(names, name(item))
	}
	var chosen []T
	for want := range strings.SplitSeq(list, ",") {
		i := slices.Index(names, want)
		if i < 0 {
			return nil, fmt.Errorf("%q is not one of %s", want, strings.Join(names, ", "))
		}
		chosen = append(chosen, items[i])
	}
	return chosen, nil
}

func campaign(opts options) error {
	ctx, stop := cluster.UntilStopped()
	defer stop()
	if err := os.MkdirAll(opts.out, 0o755); err != nil {
		return err
	}
	bin, err := os.MkdirTemp("", "campaign-workers-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(bin)

	// All compiling comes first, as it would starve the runs beside it.
	workers := map[defect.Defect]string{}
	for _, p := range opts.plans {
		if _, err := cluster.Build(ctx, cluster.Etcd, p.version); err != nil {
			return err
		}
		if workers[p.defect] == "" {
			if workers[p.defect], err = defect.BuildWorker(ctx, bin, p.defect, opts.race); err != nil {
				return err
			}
		}
	}

	var (
		runs  sync.WaitGroup
		sum   totals
		slots = make(chan struct{}, opts.parallel)
	)
	for _, p := range opts.plans {
		if slots <- struct{}{}; ctx.Err() != nil {
			break
		}
		runs.Go(func() {
			defer func() { <-slots }()
			sum.add(os.Stdout, execute(ctx, p, workers[p.defect], opts))
		})
	}
	runs.Wait()
	return errors.Join(sum.print(os.Stdout), ctx.Err())
}
