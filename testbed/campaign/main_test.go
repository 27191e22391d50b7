package main

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/etcdlock/etcdlock/testbed/campaign/check"
)

func TestSixSeedsCoverEachVersionInEachProfile(t *testing.T) {
	opts, err := parse([]string{"-seeds", "11-16"})
	pairs := map[string]bool{}
	for _, p := range opts.plans {
		pairs[string(p.version)+p.profile.name] = true
	}
	if err != nil || len(opts.plans) != 6 || len(pairs) != 6 {
		t.Fatalf("got %v, %v", opts.plans, err)
	}
}

func TestBadFlagsAreRefused(t *testing.T) {
	for _, args := range []string{"-seeds 5-4", "-seeds x", "-versions 3.4", "-profiles calm", "-parallel 0", "-duration 0s", "x"} {
		if _, err := parse(strings.Fields(args)); err == nil {
			t.Errorf("%s was accepted", args)
		}
	}
}

func TestCampaignFailsUnlessEachRunEndsAsPlanned(t *testing.T) {
	broke := func(rule check.Rule) check.Report { return check.Report{Failures: []check.Failure{{Rule: rule}}} }
	unfenced := plan{unfenced: true, mustBreak: check.Updates}
	for name, tt := range map[string]struct {
		result result
		pass   bool
	}{
		"a clean run":           {result{}, true},
		"a broken rule":         {result{Report: broke(check.Tokens)}, false},
		"a run that broke down": {result{err: errors.New("no leader")}, false},
		"a defect caught":       {result{plan: unfenced, Report: broke(check.Updates)}, true},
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
