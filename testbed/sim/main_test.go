package main

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestMain(m *testing.M) {
	if os.Getenv(childEnv) != "" {
		serveSeeds()
	}
	m.Run()
}

func TestBadFlagsAreRefusedByName(t *testing.T) {
	for args, want := range map[string]string{
		"-seeds 5-1": "-seeds", "-seeds x": "-seeds", "-seeds 1-99999999999": "-seeds", "-parallel 0": "-parallel",
		"-for -1s": "-for", "-replays -1": "-replays", "-defects nothing": "-defects", "-out=": "-out", "7": "not a flag",
		"-defects all,term-ignored": "all by itself", "-bogus": "-bogus",
	} {
		var printed strings.Builder
		if _, err := parse(strings.Fields(args), &printed); err == nil || !strings.Contains(err.Error(), want) || printed.Len() > 0 {
			t.Errorf("%s: got %v, and printed %q; want only an error with a word of %s", args, err, &printed, want)
		}
	}
}

func simulateWith(t *testing.T, program, args string) (string, error) {
	opts, err := parse(append(strings.Fields(args), "-out", t.TempDir()), io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	err = simulate(t.Context(), program, opts, &out)
	return out.String(), err
}

func TestSeedsAreSpreadOverChildrenAndSummed(t *testing.T) {
	out, err := simulateWith(t, os.Args[0], "-seeds 3-5 -parallel 2")
	if err != nil || !strings.HasPrefix(out, "3 seeds, 0 failed") || strings.Contains(out, "\n0 grants") {
		t.Errorf("got %v, and\n%s", err, out)
	}
}

func TestInterruptedRunPrintsItsTotals(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	interrupt()
	var out strings.Builder
	err := simulate(ctx, os.Args[0], options{first: 1, last: 1000, parallel: 1}, &out)
	if !errors.Is(err, context.Canceled) || !strings.Contains(out.String(), "simulated hours") {
		t.Errorf("got %v, and\n%s", err, &out)
	}
}

func TestManySeedsWithLittleWorkAreNoPass(t *testing.T) {
	program := filepath.Join(t.TempDir(), "child")
	if err := os.WriteFile(program, []byte("#!/bin/sh\nwhile read seed; do echo '{\"Acked\": 19}'; done\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	if _, err := simulateWith(t, program, "-seeds 1-50"); err == nil || !strings.Contains(err.Error(), "950 updates") {
		t.Errorf("got %v; want a complaint about 950 updates", err)
	}
}

func TestChildThatCrashesFailsItsSeedAlone(t *testing.T) {
	program := filepath.Join(t.TempDir(), "child")
	script := "#!/bin/sh\nwhile read seed; do [ $seed = 2 ] && echo panic: oh no >&2 && exit 2; echo '{}'; done\n"
	if err := os.WriteFile(program, []byte(script), 0o755); err != nil {
		t.Fatal(err)
	}
	out, err := simulateWith(t, program, "-seeds 1-3 -parallel 1 -replays 4")
	for _, want := range []string{"seed 2 FAILED", "panic: oh no", "3 seeds, 1 failed", "again in 4 of 4 replays"} {
		if err == nil || !strings.Contains(out, want) {
			t.Fatalf("got %v, and no %q in\n%s", err, want, out)
		}
	}
}
