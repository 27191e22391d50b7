package main

import (
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// unlocked is a side that grants every name to everyone.
const unlocked side = "unlocked"

func TestMain(m *testing.M) {
	holdIfChild()
	newLocker[unlocked] = func(*client, context.Context) (locker, error) {
		return func(context.Context, string, bool) (step, error) {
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
		err     error
		want    []string
	}{
		{"-rounds 1 -round 50ms -rows cycle1|cycle256|refuse64|hot2-1ms", nil, []string{
			`cycle1. (\| [\d,.]+ ){4}`, `cycle256. (\| [\d,.]+ ){4}`, `refuse64. \| \d`, `hot2-1ms. \| \d+ \(\d`,
		}},
		{"-rounds 2 -round 50ms -rows transfer|slots|far|busy2", nil, []string{
			`transfer. \| \d`, `slots. \| \d`, "too short", `busy2. \| \d`,
		}},
		{"hold -locks 20 -periods 1 -ttl 3s", nil, []string{`\| 20 \| 0 \|.* [1-9][\d.]* s \|\n`}},
		{"hold -by do -locks 20 -periods 1 -ttl 3s", nil, []string{"by do", `\| 20 \| 0 \|`}},
		{"fleet -rows rare -gap 100ms", nil, []string{`rare-mutex \| 1 \|`, `rare-do \| 1 \|.*\| 0 \| met`}},
		{"soak -cycles 100 -callers 8", errTooShort, []string{"retention=30s", "100 cycles without an error"}},
		{"latency -round 300ms -rates 100 -callers 4", nil, []string{"3 members", `\| 100 \| \d\d \|`, `\| 4 \| \d`}},
	} {
		t.Run(c.command, func(t *testing.T) {
			t.Parallel()
			var out strings.Builder
			if err := run(t.Context(), strings.Fields(c.command), &out, t.Output()); !errors.Is(err, c.err) {
				t.Errorf("got %v, want %v", err, c.err)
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
		"-rows (": "-rows", "-rounds 1 soak": "before the flags", "hold -locks 1,x": "above zero",
		"-etcd v2": "unknown etcd version", "-members 2": "1 or 3", "fleet -ours -svg x": "leaves one",
		"hold -by x": "want one of", "fleet -rows crowd": "no row", "fleet -members 1,2": "1 or 3",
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
	for name, work := range map[string]workload{
		"hot": hot(briefHold), "refusals": refusals, "transfers": transfers(2), "slots": slots, "busy": busyNames, "far": farRival,
	} {
		if _, err := e.measure(t.Context(), unlocked, work, 8, time.Minute); !errors.Is(err, errTwoHolders) {
			t.Errorf("%s: got %v", name, err)
		}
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
		{id: "wait", section: waitSection, waitGoal: 199 * ms, outcomes: outcomes},
		{id: "long", section: waitSection, waitGoal: 1500 * ms, outcomes: outcomes},
	}
	var out strings.Builder
	report(&env{out: &out}, rows)
	wantMatches(t, out.String(), pluck([]string{
		"| 3,000 (1,000–8,000) | 1,000 (800–1,200) | 3.00 | 5.00 | 100.00 / 198.00 (0.00 / 0.00) | 3.00 (0.00) | ratio 4, **missed** |",
		"| 1,875 (750) | 2.50 | 200 (70) | 3.0 (0.0) | ratio 2.5, met; wait 210ms, met; 2 entries, **missed** |",
		"| 200 (70) | 100 (35) | 200 (70) | wait 199ms, **missed** |",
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

func TestTheSoakTellsGrowthFromWarmUpAndNoise(t *testing.T) {
	t.Parallel()
	for want, leak := range map[string]func(*sample, float64){
		"": func(m *sample, i float64) { // no leak: the machine speeds up
			m.cycles += 2000 * max(int(i)-40, 0)
			m.database *= min(max(1+(i-40)/8, 1), 3)
		},
		"heap":       func(m *sample, i float64) { m.heap += i / 20 },
		"Goroutines": func(m *sample, i float64) { m.goroutines += 3 * i },
		"Leases":     func(m *sample, i float64) { m.leases += 10 * i },
		"Database":   func(m *sample, i float64) { m.database += 3 * i },
	} {
		samples := make([]sample, 100)
		for i := range samples {
			level := min(float64(i)/20, 1) * (1 + float64(i%4)/10)
			samples[i] = sample{
				at: time.Duration(i) * time.Second, cycles: 1000 * i,
				heap: 4 * level, goroutines: 300 * level, leases: 1000 * level, database: 300 * level,
			}
			leak(&samples[i], float64(i))
		}
		err := judge(&env{out: io.Discard}, samples, 20*time.Second)
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("leak %q: got %v", want, err)
		}
	}
}

func TestArrivalsComeAtTheRateAsked(t *testing.T) {
	t.Parallel()
	if n := len(arrivals(116, 1000*time.Second)); math.Abs(float64(n)-116_000) > 1160 {
		t.Errorf("got %d arrivals in 1,000 s at 116 a second", n)
	}
}

func TestTheFleetMeetsEachFault(t *testing.T) {
	t.Parallel()
	const s = time.Second
	for _, c := range []struct {
		row  fleetRow
		err  error
		want []string
	}{
		{ // The pause outlasts the TTL, so all 12 standing locks must be counted as lost.
			fleetRow{"pause-do", scenario{pause: 5 * s}, byDo, []requirement{noLockLost}}, errMissed,
			[]string{`pause-do \| [1-9]\d \|.* \| [4-9]\.\d\d s \|  \| \*\*missed\*\*: no lock lost`},
		},
		{
			fleetRow{"death-acquire", scenario{dying: 20}, byAcquire, nil}, nil,
			[]string{`\| 20 free after [1-9]`},
		},
		{
			fleetRow{"waiters", scenario{waiters: 20}, byDo, []requirement{allServed}}, nil,
			[]string{`waiters-mutex .* 20 of 20 served`, `waiters \|.* [\d.]+ / [\d.]+ \| [\d.]+ / [\d.]+ \|.* met`},
		},
	} {
		t.Run(c.row.id, func(t *testing.T) {
			t.Parallel()
			c.row.clients, c.row.rate, c.row.recovery = 2, 20, 2*s
			f := &fleet{delay: time.Millisecond, ttl: 3 * s, steady: s, timeout: 10 * s, oursOnly: c.row.waiters == 0}
			var out strings.Builder
			cfg := cluster.Config{Members: 1, Slowable: true}
			if err := f.compare(t.Context(), &env{out: &out, log: t.Output()}, cfg, []fleetRow{c.row}); !errors.Is(err, c.err) {
				t.Errorf("got %v, want %v", err, c.err)
			}
			wantMatches(t, out.String(), c.want...)
		})
	}
}

func TestCallsAreNormalOnlyAfterTheLastBadSecond(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		bad  arrival
		n    int // of the 20 calls in the fourth second
		want time.Duration
	}{
		"a few slow": {arrival{took: time.Second}, 2, 0},
		"many slow":  {arrival{took: time.Second}, 3, 4 * time.Second},
		"many late":  {arrival{took: 1, late: time.Second}, 3, 4 * time.Second},
		"unanswered": {arrival{}, 3, 4 * time.Second},
		"one failed": {arrival{took: 1, err: io.EOF}, 1, 4 * time.Second},
	} {
		s := stream{quick: leastQuick}
		from := time.Now()
		for i := range 200 {
			a := arrival{took: time.Millisecond}
			if 60 <= i && i < 60+c.n {
				a = c.bad
			}
			a.due = from.Add(time.Duration(i) * 50 * time.Millisecond)
			s.arrivals = append(s.arrivals, a)
		}
		if got := s.normalSince(from, 10); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestQuickFollowsTheSteadyLatencyWithinBounds(t *testing.T) {
	t.Parallel()
	const ms = time.Millisecond
	for steady, want := range map[time.Duration]time.Duration{ms: 250 * ms, 300 * ms: 600 * ms, time.Hour: 1000 * ms} {
		if got := quickLimit([]time.Duration{steady}); got != want {
			t.Errorf("after %v: got %v, want %v", steady, got, want)
		}
	}
}

func TestEachRequirementCanBeMissed(t *testing.T) {
	t.Parallel()
	all := []requirement{noLockLost, noCallFailed, noWriteFailed, allServed, fewLeaseEnds, normalInTime, freeInTime}
	for want, spoil := range map[string]func(*fleetOutcome){
		"":                                 func(*fleetOutcome) {},
		"no lock lost":                     func(o *fleetOutcome) { o.lost++ },
		"no call failed":                   func(o *fleetOutcome) { o.failed++ },
		"no write failed":                  func(o *fleetOutcome) { o.failedWrites++ },
		"under 10 lease ends a second":     func(o *fleetOutcome) { o.leaseEnds++ },
		"normal within 5s":                 func(o *fleetOutcome) { o.normalAfter = never },
		"all served;free within 12s":       func(o *fleetOutcome) { o.left++ },
		"normal within 5s;free within 12s": func(o *fleetOutcome) { o.normalAfter++; o.doneAfter++ },
	} {
		o := fleetOutcome{ttl: 10 * time.Second, leaseEnds: 9, normalAfter: 5 * time.Second, doneAfter: 12 * time.Second}
		o.recovery = 5 * time.Second
		spoil(&o)
		if got := strings.Join(o.missed(all), ";"); got != want {
			t.Errorf("missed %q, want %q", got, want)
		}
	}
}

func TestRequestsSideBySideAreOneRoundTrip(t *testing.T) {
	t.Parallel()
	at := time.UnixMilli
	log := requestLog{requests: []request{{at(0), at(11)}, {at(10), at(20)}, {at(15), at(21)}, {at(22), at(30)}}}
	if got := log.roundTrips(at(5)); got != 2 {
		t.Errorf("got %d round trips, want 2", got)
	}
}
