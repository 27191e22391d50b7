package main

import (
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// unlocked is a side that grants every name to everyone.
const unlocked side = "unlocked"

func TestMain(m *testing.M) {
	holdIfChild()
	newLocker[unlocked] = func(*client, context.Context) (locker, error) {
		return func(context.Context, string) (step, error) {
			return func(ctx context.Context) error { return ctx.Err() }, nil
		}, nil
	}
	goleak.VerifyTestMain(m)
}

func wantMatches(t *testing.T, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(text) {
			t.Errorf("no %q in:\n%s", pattern, text)
		}
	}
}

func TestEachPartRunsAndReports(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		command string
		want    []string
	}{
		{"-rounds 1 -round 50ms -rows cycle1|cycle256|hot2-1ms", []string{
			`cycle1. (\| [\d,.]+ ){4}`, `cycle256. (\| [\d,.]+ ){4}`, `hot2-1ms. \| \d+ \(\d`,
		}},
		{"hold -locks 20 -periods 1", []string{`\| 20 \| 0 \| [\d.]+% \|`}},
	} {
		t.Run(c.command, func(t *testing.T) {
			t.Parallel()
			var out strings.Builder
			if err := run(t.Context(), strings.Fields(c.command), &out, t.Output()); err != nil {
				t.Error(err)
			}
			wantMatches(t, out.String(), c.want...)
		})
	}
}

func TestOneRowCanBeProfiledAlone(t *testing.T) {
	t.Parallel()
	var out strings.Builder
	profile := filepath.Join(t.TempDir(), "client")
	args := append(strings.Fields("-rows hot2-1ms -ours -rounds 2 -round 50ms -profile"), profile)
	if err := run(t.Context(), args, &out, t.Output()); err != nil {
		t.Fatal(err)
	}
	wantMatches(t, out.String(), `hot2-1ms. \| [\d,]+ \|  \|`)
	for _, kind := range []string{".cpu", ".allocs"} {
		if data, err := os.ReadFile(profile + kind); len(data) == 0 {
			t.Errorf("no %s profile: %v", kind, err)
		}
	}
}

func TestBadArgumentsAreRefused(t *testing.T) {
	t.Parallel()
	for command, want := range map[string]string{
		"tabel": "unknown part", "-rounds 0": "above zero", "-round -1s": "above zero", "-rows cycle": "no row",
		"-rows (": "-rows", "-rounds 1 hold": "before the flags", "fleet -detached 1,x": "above zero",
		"-etcd v2": "unknown etcd version", "-members 2": "1 or 3", "fleet -ours -svg x": "leaves one",
		"fleet -rows crowd": "no row", "fleet -members 1,2": "1 or 3",
		"fleet -etcd v3.7.4,v2": "unknown etcd version",
	} {
		err := run(t.Context(), strings.Fields(command), io.Discard, io.Discard)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", command, err, want)
		}
	}
}

func TestALockThatExcludesNobodyIsCaught(t *testing.T) {
	t.Parallel()
	e := &env{settings: settings{members: 1}, out: io.Discard}
	if err := e.start(t.Context()); err != nil {
		t.Fatal(err)
	}
	defer e.cluster.Close()
	if _, err := e.measure(t.Context(), unlocked, hot(time.Millisecond), 8, time.Minute); !errors.Is(err, errTwoHolders) {
		t.Errorf("got %v", err)
	}
}

func TestTheTableAddsUp(t *testing.T) {
	t.Parallel()
	var latencies []time.Duration
	for ms := 200; ms > 0; ms-- {
		latencies = append(latencies, time.Duration(ms)*time.Millisecond)
	}
	outcomes := map[side]series{
		ours: {
			{seconds: 1, calls: 1000, handovers: 200, entries: 3000, latencies: latencies[:150]},
			{seconds: 1, calls: 8000, handovers: 4300, entries: 30000, waits: latencies},
			{seconds: 2, calls: 6000, handovers: 3000, entries: 12000, latencies: latencies[150:]},
		},
		mutex: {{seconds: 1, calls: 800, handovers: 750, waits: latencies[130:]}, {seconds: 1, calls: 1200, handovers: 750}},
		bare:  {{seconds: 1, calls: 5000}},
	}
	const ms = time.Millisecond
	rows := []row{
		{id: "rate", ratioGoal: 4, outcomes: outcomes},
		{id: "hot", section: hotSection, ratioGoal: 2.5, waitGoal: ms, waitFactor: 3, entriesGoal: 2, outcomes: outcomes},
		{id: "wait", section: hotSection, waitGoal: 199 * ms, outcomes: outcomes},
		{id: "long", section: hotSection, waitGoal: 1500 * ms, outcomes: outcomes},
	}
	var out strings.Builder
	report(&env{out: &out}, rows)
	wantMatches(t, out.String(), pluck([]string{
		"| 3,000 (1,000–8,000) | 1,000 (800–1,200) | 3.00 | 5.00 | 100.00 / 198.00 (0.00 / 0.00) | 3.00 (0.00) | ratio 4, **missed** |",
		"| 1,875 (750) | 2.50 | 200 (70) | 3.0 (0.0) | ratio 2.5, met; wait 210ms, met; 2 entries, **missed** |",
		"| 200 (70) | 3.0 (0.0) | wait 199ms, **missed** |",
		"| wait 1.5s, too short to tell |",
	}, regexp.QuoteMeta)...)
}

func TestTheChartPlacesEachSecondOnALogarithmicScale(t *testing.T) {
	t.Parallel()
	var svg struct {
		Text  []string `xml:"text"`
		Lines []struct {
			Points string `xml:"points,attr"`
		} `xml:"polyline"`
	}
	drawn := chart([]panel{{title: "a<b", ours: []time.Duration{0, time.Second}, mutex: []time.Duration{time.Minute}}})
	if err := xml.Unmarshal(drawn, &svg); err != nil {
		t.Fatal(err)
	}
	wantMatches(t, fmt.Sprint(svg), "a<b 10ms 100ms 1s 10s", regexp.QuoteMeta("{60.0,100.0} {60.0,220.0 212.5,140.0}"))
}
