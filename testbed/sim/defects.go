package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/etcdlock/etcdlock/testbed/campaign/check"
	"github.com/etcdlock/etcdlock/testbed/campaign/defect"
)

// catchDefects builds this program anew for each defect, and fails unless some seed catches each.
func catchDefects(ctx context.Context, opts options, out io.Writer) error {
	var missed []defect.Defect
	for _, d := range opts.defects {
		caught, err := catch(ctx, d, opts, out)
		if err != nil {
			return fmt.Errorf("%s: %w", d, err)
		}
		if !caught {
			missed = append(missed, d)
		}
	}
	if missed != nil {
		return fmt.Errorf("seeds %d to %d did not catch %v", opts.first, opts.last, missed)
	}
	return nil
}

func catch(ctx context.Context, d defect.Defect, opts options, out io.Writer) (bool, error) {
	dir, err := os.MkdirTemp("", "sim-")
	if err != nil {
		return false, err
	}
	defer os.RemoveAll(dir)
	overlay, err := defect.Overlay(ctx, dir, d)
	if err != nil {
		return false, err
	}
	program := filepath.Join(dir, "sim")
	build := exec.CommandContext(ctx, "go", "build", "-overlay", overlay, "-ldflags=-w", "-o", program,
		"github.com/etcdlock/etcdlock/testbed/sim")
	if output, err := build.CombinedOutput(); err != nil {
		return false, fmt.Errorf("go build: %w\n%s", err, output)
	}
	var first outcome
	broken := map[check.Rule]int{}
	for o, err := range outcomes(ctx, program, opts, seedRange(opts)) {
		if err != nil {
			return false, err
		}
		if len(o.Failures) > 0 {
			broken[o.Failures[0].Rule]++
		}
		if o.Failures = breaches(o, d.Breaks()); len(o.Failures) > 0 {
			first = o
			break
		}
	}
	if first.Failures == nil {
		fmt.Fprintf(out, "%s: not caught by %s; seeds that broke other rules: %v\n", d, d.Breaks(), broken)
		return false, nil
	}
	if err := report(io.Discard, first, opts.out, string(d)); err != nil {
		return false, err
	}
	again, err := replay(ctx, program, opts, first)
	fmt.Fprintf(out, "%s: caught by seed %d, and again in %d of %d replays\n  %s\n",
		d, first.Seed, again, opts.replays, headline(first.Failures[0]))
	return true, err
}

func breaches(o outcome, rule check.Rule) []check.Failure {
	return slices.DeleteFunc(o.Failures, func(f check.Failure) bool { return f.Rule != rule })
}
