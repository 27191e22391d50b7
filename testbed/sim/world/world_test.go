package world

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

func TestSeedsBringEveryKindOfFault(t *testing.T) {
	missing := map[string]bool{}
	for _, f := range slices.Concat(lanes...) {
		missing[f.kind] = true
	}
	for seed := uint64(1); len(missing) > 0; seed++ {
		if seed > 100 {
			t.Fatalf("no seed brought %v", slices.Sorted(maps.Keys(missing)))
		}
		res := Run(t, seed)
		if len(res.Failures) > 0 {
			t.Fatalf("seed %d: %v", seed, res.Failures)
		}
		for kind := range res.Faults {
			delete(missing, kind)
		}
	}
}

func TestExcerptKeepsWhatBearsOnTheFailure(t *testing.T) {
	const second = history.Time(1e9)
	ours, other := history.Grant{Name: "lock-1", Holder: "a", Token: 5}, history.Grant{Name: "lock-2", Holder: "b", Token: 6}
	got := Excerpt([]history.Event{
		{At: 1 * second, Kind: history.Call, ID: "w1-1", Op: history.OpDo, Names: []string{"lock-1"}},
		{At: 2 * second, Kind: history.Put, Grant: ours, Lease: 0xa},
		{At: 3 * second, Kind: history.Put, Grant: other, Lease: 0xb},
		{At: 4 * second, Kind: history.Return, ID: "w1-1", Op: history.OpDo, Outcome: history.Unknown},
		{At: 5 * second, Kind: history.KeepAlive, Lease: 0xb},
		{At: 6 * second, Kind: history.KeepAlive, Lease: 0xa},
		{At: 7 * second, Kind: history.KeepAlive, Lease: 0xa},
		{At: 8 * second, Kind: history.Fault, Start: 1 * second, Detail: "slow-disk 5ms"},
	}, "w1 renewed lock-1#5 (a) at 6.000, which had been there for nobody since 4.000")
	for i := range got {
		got[i] = strings.Join(strings.Fields(got[i]), " ")
	}
	if want := []string{
		"8.0000 fault from 1.000 slow-disk 5ms",
		"1.0000 call w1-1 Do [lock-1]",
		"2.0000 put lock-1#5 (a) lease a",
		"4.0000 return w1-1 Do unknown",
		"6.0000 keepalive lease a",
	}; !slices.Equal(got, want) {
		t.Errorf("got\n%s", strings.Join(got, "\n"))
	}
}

func TestExcerptShowsEveryRecordOfAFailureToTheLatestEnd(t *testing.T) {
	first, second := history.Grant{Name: "lock-1", Token: 5}, history.Grant{Name: "quiet-12", Token: 6}
	events := []history.Event{
		{At: 1, Kind: history.Put, Grant: first, Lease: 0xa},
		{At: 2, Kind: history.Put, Grant: second, Lease: 0xb},
		{At: 3, Kind: history.KeepAlive, Lease: 0xb},
		{At: 4, Kind: history.Belief, Grant: second},
		{At: 5, Kind: history.KeepAlive, Lease: 0xa},
	}
	for failure, want := range map[string]int{"DoAny took both lock-1#5 () and quiet-12#6 ()": 4, "quiet-12 is wrong": 2} {
		if got := Excerpt(events, failure); len(got) != want {
			t.Errorf("%s: want %d lines; got\n%s", failure, want, strings.Join(got, "\n"))
		}
	}
}
