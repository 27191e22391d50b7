// Sim runs real Clients against a model of etcd on fake time, under seeded faults, and checks each history by the
// campaign's rules. See README.md.
//
//	go run ./sim -seeds 1-1000
//	go run ./sim -defects all
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/defect"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

type options struct {
	first, last uint64
	limit       time.Duration
	parallel    int
	replays     int
	defects     []defect.Defect
	out         string
}

func main() {
	if os.Getenv(childEnv) != "" {
		serveSeeds()
	}
	opts, err := parse(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "sim:", err)
		os.Exit(2)
	}
	if err := run(opts); err != nil {
		fmt.Fprintln(os.Stderr, "sim:", err)
		os.Exit(1)
	}
}

func run(opts options) error {
	ctx, stop := cluster.UntilStopped()
	defer stop()
	if opts.defects != nil {
		return catchDefects(ctx, opts, os.Stdout)
	}
	program, err := os.Executable()
	if err != nil {
		return err
	}
	return simulate(ctx, program, opts, os.Stdout)
}

func parse(args []string, usage io.Writer) (opts options, err error) {
	flags := flag.NewFlagSet("sim", flag.ContinueOnError)
	flags.SetOutput(io.Discard) // the caller prints the error
	seeds := flags.String("seeds", "1-200", "a seed, or a range of them")
	defects := flags.String("defects", "", "`all`, or a list with commas: build each in, and fail unless a seed catches it")
	flags.DurationVar(&opts.limit, "for", 0, "start no seed after this much real time")
	flags.IntVar(&opts.parallel, "parallel", runtime.GOMAXPROCS(0), "how many processes run seeds")
	flags.IntVar(&opts.replays, "replays", 10, "how often a seed that fails is run again")
	flags.StringVar(&opts.out, "out", "out", "the folder for the whole histories of seeds that fail")
	if err := flags.Parse(args); errors.Is(err, flag.ErrHelp) {
		flags.SetOutput(usage)
		flags.Usage()
		return opts, err
	} else if err != nil {
		return opts, fmt.Errorf("%w; see -help", err)
	}
	from, to, isRange := strings.Cut(*seeds, "-")
	if !isRange {
		to = from
	}
	var errFrom, errTo error
	opts.first, errFrom = strconv.ParseUint(strings.TrimSpace(from), 10, 32)
	opts.last, errTo = strconv.ParseUint(strings.TrimSpace(to), 10, 32)
	switch {
	case flags.NArg() > 0:
		return opts, fmt.Errorf("%q is not a flag; see -help", flags.Arg(0))
	case errFrom != nil || errTo != nil || opts.first > opts.last:
		return opts, fmt.Errorf("-seeds is %q; want a number below 2^32, or a range such as 1-200", *seeds)
	case opts.limit < 0:
		return opts, fmt.Errorf("-for is %v; want no less than zero", opts.limit)
	case opts.parallel < 1 || opts.parallel > 1024:
		return opts, fmt.Errorf("-parallel is %d; want from 1 to 1024", opts.parallel)
	case opts.replays < 0:
		return opts, fmt.Errorf("-replays is %d; want no less than zero", opts.replays)
	case opts.out == "":
		return opts, errors.New("-out is empty; want a folder")
	case *defects == "all":
		opts.defects = defect.All()
	case *defects != "":
		for name := range strings.SplitSeq(*defects, ",") {
			d := defect.Defect(strings.TrimSpace(name))
			if d == "all" {
				return opts, fmt.Errorf("-defects is %q; want all by itself, or a list without it", *defects)
			}
			if !slices.Contains(defect.All(), d) {
				return opts, fmt.Errorf("-defects has %q; want all, or some of %v", name, defect.All())
			}
			opts.defects = append(opts.defects, d)
		}
	}
	return opts, nil
}

// simulate runs every seed, and fails if any does.
func simulate(ctx context.Context, program string, opts options, out io.Writer) error {
	const mostFailures = 10 // by then, more of them say nothing new
	var sum totals
	var failed []outcome
	start := time.Now()
	for o, err := range outcomes(ctx, program, opts, seedRange(opts)) {
		if err != nil {
			sum.print(out, time.Since(start))
			return fmt.Errorf("stopped after %d seeds: %w", sum.seeds, err)
		}
		if sum.add(o); len(o.Failures) > 0 {
			if err := report(out, o, opts.out, "seed"); err != nil {
				return err
			}
			if failed = append(failed, o); len(failed) == mostFailures {
				break
			}
		}
	}
	sum.print(out, time.Since(start))
	for _, o := range failed {
		if opts.replays == 0 {
			break
		}
		again, err := replay(ctx, program, opts, o)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "seed %d broke %s again in %d of %d replays\n", o.Seed, o.Failures[0].Rule, again, opts.replays)
	}
	if len(failed) > 0 {
		return fmt.Errorf("%d of %d seeds failed", len(failed), sum.seeds)
	}
	return sum.checkCoverage()
}
