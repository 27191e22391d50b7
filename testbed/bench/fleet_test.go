package main

import (
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

func TestTheFleetMeetsEachFault(t *testing.T) {
	t.Parallel()
	const ms, s = time.Millisecond, time.Second
	served := []requirement{noneLeft}
	for _, c := range []struct {
		scenario
		way  way
		err  error
		want string
	}{
		{ // The pause outlasts the TTL, so the standing locks must be counted as lost.
			scenario{name: "pause", fault: pause(5 * s), requires: []requirement{noLockLost}}, byDo, errMissed,
			`pause-do. \| [1-9]\d \|.* \| [4-9]\.\d\d s.* \*\*missed\*\*: no lock lost`,
		},
		{scenario{name: "death", fault: death(20), mutex: compared, requires: served}, byDo, nil, `(?s)(20 of 20 free after [1-9].*){2}`},
		{scenario{name: "expire", fault: expire(20), requires: served}, byAcquire, nil, `20 of 20 free after [2-9]`},
		{scenario{name: "role", role: true, fault: burst(20, s), requires: served}, byDo, nil, `20 of 20 granted`},
		{scenario{name: "restart", fault: restart(2, ms)}, byAcquire, nil, `2 restarted`},
		{scenario{name: "refused", fault: refuse(5), requires: served}, byDo, nil, `5 of 5 refused`},
		{scenario{name: "hot", fault: contend(3, ms, s), mutex: judgedByMutex}, byAcquire, nil, `(?s)hot-mutex.*turns.*hot-acquire.*turns`},
		{scenario{name: "detach", detach: true}, byAcquire, nil, `([3-9]\d|2[3-9]) leases made`},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			c.clients, c.rate, c.disk, c.steady = bystanders+2, 20, ms, s
			c.fillIn()
			f := &fleet{config: etcdlock.Config{TTL: 3 * s}}
			var out strings.Builder
			err := f.compare(t.Context(), &env{out: &out, log: t.Output()}, cluster.Config{Members: 1}, []fleetRow{{&c.scenario, c.way}})
			if !errors.Is(err, c.err) {
				t.Errorf("got %v, want %v", err, c.err)
			}
			wantMatches(t, out.String(), c.want)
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
	const s = time.Second
	all := []requirement{
		noLockLost, noCallFailed, noWriteFailed, noSlowWrite, noLeaseMade, noneLeft, fewLeaseEnds, normalInTime, freeInTime, fairTurns,
	}
	for want, spoil := range map[string]func(*fleetOutcome){
		"":                                 func(*fleetOutcome) {},
		"no lock lost":                     func(o *fleetOutcome) { o.lost++ },
		"no call failed":                   func(o *fleetOutcome) { o.failed++ },
		"no write failed":                  func(o *fleetOutcome) { o.failedWrites++ },
		"every write under 1s":             func(o *fleetOutcome) { o.worstWrite++ },
		"no lease made":                    func(o *fleetOutcome) { o.leasesMade++ },
		"under 10 lease ends a second":     func(o *fleetOutcome) { o.leaseEnds++ },
		"normal within 5s":                 func(o *fleetOutcome) { o.normalAfter = never },
		"none left;free within 11s":        func(o *fleetOutcome) { o.left++ },
		"normal within 5s;free within 11s": func(o *fleetOutcome) { o.normalAfter++; o.freeAfter++ },
		"a turn within 6.0 s":              func(o *fleetOutcome) { o.worstWait++ },
		"a turn within 4.0 s":              func(o *fleetOutcome) { o.contest = 4 * s },
	} {
		o := fleetOutcome{
			scenario: &scenario{recovery: 5 * s}, baseline: &fleetOutcome{worstWait: 2 * s}, ttl: 10 * s, worstWrite: s - 1,
			leaseEnds: 9, normalAfter: 5 * s, freeAfter: 11 * s, worstWait: 6*s - 1, contest: 20 * s,
		}
		spoil(&o)
		if got := strings.Join(o.missed(all), ";"); got != want {
			t.Errorf("missed %q, want %q", got, want)
		}
	}
}
