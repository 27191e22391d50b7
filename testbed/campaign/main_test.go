package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/etcdlock/etcdlock/testbed/campaign/check"
)

func TestTwelveSeedsCoverEveryCombination(t *testing.T) {
	opts, err := parse([]string{"-seeds", "11-22"})
	pairs := map[string]bool{}
	for _, p := range opts.plans {
		pairs[fmt.Sprint(p.version, p.profile.name, p.passwords)] = true
	}
	if err != nil || len(opts.plans) != 12 || len(pairs) != 12 {
		t.Fatalf("got %v, %v", opts.plans, err)
	}
}

func TestBadFlagsAreRefused(t *testing.T) {
	for _, line := range []string{
		"-seeds 5-4", "-seeds x", "-seeds 1-2000000000", "-versions 3.4", "-profiles calm", "-auth tls", "-parallel 0", "-out=",
		"-duration 0s", "-duration 1000000h", "x",
		"-can-fail -seeds 1-20", "-can-fail -versions 3.5,3.6", "-can-fail -profiles defaults",
	} {
		args := strings.Fields(line)
		if _, err := parse(args); err == nil || !strings.Contains(err.Error(), strings.TrimSuffix(args[0], "=")) {
			t.Errorf("%s: got %v; want an error that names it", line, err)
		}
	}
}

func TestCanFailTakesASeedAndAVersion(t *testing.T) {
	for line, want := range map[string]string{
		"-can-fail":                        "seed-1-v3.7",
		"-can-fail -seeds 9 -versions 3.5": "seed-9-v3.5",
	} {
		if opts, err := parse(strings.Fields(line)); err != nil || !strings.HasPrefix(opts.plans[0].String(), want) {
			t.Errorf("%s: got %v, %v; want %s", line, opts.plans, err, want)
		}
	}
}

func TestRunThatBreaksDownLeavesTheReason(t *testing.T) {
	res := execute(t.Context(), plan{version: "v0.0.0"}, "", options{out: t.TempDir()})
	got, err := os.ReadFile(filepath.Join(res.kept, "failures.txt"))
	if res.passed() || err != nil || !strings.Contains(string(got), "unknown etcd version") {
		t.Fatalf("%v left %q, %v", res, got, err)
	}
}

func TestCampaignFailsUnlessEachRunEndsAsPlanned(t *testing.T) {
	broke := func(rules ...check.Rule) (r check.Report) {
		for _, rule := range rules {
			r.Failf(rule, "broken")
		}
		return r
	}
	unfenced := plan{unfenced: true, mustBreak: []check.Rule{check.Updates, check.Bank}}
	for name, tt := range map[string]struct {
		result result
		pass   bool
	}{
		"a clean run":           {result{}, true},
		"a broken rule":         {result{Report: broke(check.Tokens)}, false},
		"a run that broke down": {result{err: errors.New("no leader")}, false},
		"a defect caught":       {result{plan: unfenced, Report: broke(check.Updates, check.Bank)}, true},
		"a defect half caught":  {result{plan: unfenced, Report: broke(check.Updates)}, false},
		"a defect missed":       {result{plan: unfenced}, false},
		"a defect's idle run":   {result{plan: unfenced, Report: broke(check.Progress)}, false},
	} {
		var sum totals
		sum.add(io.Discard, tt.result)
		if err := sum.print(io.Discard); (err == nil) != tt.pass {
			t.Errorf("%s: got %v; want a pass: %v", name, err, tt.pass)
		}
	}
}
