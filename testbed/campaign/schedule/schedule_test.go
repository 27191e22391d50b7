package schedule

import (
	"reflect"
	"slices"
	"testing"
	"time"
)

const ttl = 10 * time.Second

func TestSeedFixesTheSchedule(t *testing.T) {
	of := func(seed uint64) [][]Fault { return New(seed, Mixed(0), time.Minute, ttl) }
	if first, again := of(1), of(1); !reflect.DeepEqual(first, again) || reflect.DeepEqual(first, of(2)) {
		t.Fatal("want the same schedule from the same seed, and another from another")
	}
}

func TestThreeMinutesHoldEveryKindOneAtATimePerLane(t *testing.T) {
	const kinds = 15
	for seed := range uint64(50) {
		seen := map[Kind]bool{}
		for _, lane := range New(seed, Mixed(0), 3*time.Minute, ttl) {
			var free time.Duration
			for _, f := range lane {
				short := f.Kind == FreezeWorker && f.For <= ttl || f.Kind == FreezeLeader && f.For <= 12*time.Second
				if short || f.At < free {
					t.Fatalf("seed %d: %+v is too short, or starts before %v", seed, f, free)
				}
				seen[f.Kind], free = true, f.At+f.For
			}
		}
		if len(seen) != kinds {
			t.Fatalf("seed %d has only %v", seed, seen)
		}
	}
}

func TestPausesKeepTheirInterval(t *testing.T) {
	var got []time.Duration
	for _, f := range slices.Concat(New(1, Mixed(5*time.Second), 20*time.Second, 2*time.Second)...) {
		if f.Kind == FreezeWorker {
			got = append(got, f.At)
		}
	}
	if want := []time.Duration{5 * time.Second, 10 * time.Second, 15 * time.Second}; !slices.Equal(got, want) {
		t.Fatalf("pauses at %v; want %v", got, want)
	}
}
