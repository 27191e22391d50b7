package lease

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/etcdlock/etcdlock/internal/batch"
	"github.com/etcdlock/etcdlock/internal/hedge"
)

// holdMany returns one lock with far more records than a renewal reads.
func (f *fixture) holdMany() *lock {
	keys := make([]string, 2000)
	for i := range keys {
		keys[i] = fmt.Sprint("/p/", i)
	}
	r, err := f.pool.Reserve(f.t.Context(), keys, false)
	if err != nil {
		f.t.Fatal(err)
	}
	return f.hold(r)
}

func TestEveryRecordIsReadOnceInEachRenewalPeriod(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		l := f.holdMany()
		f.until(2 * renewEvery)
		reads := map[string]int{}
		for _, r := range slices.Concat(f.sent("renew"), f.sent("read")) {
			for _, key := range r.keys {
				reads[key]++
			}
		}
		if slices.ContainsFunc(l.keys, func(key string) bool { return reads[key] != 2 }) {
			t.Fatalf("in two periods, read %v", reads)
		}
	})
}

func TestSlowOrFailingReadsOfManyRecordsLoseNoLeaseAndHideNoRemoval(t *testing.T) {
	for name, c := range map[string]struct {
		read answer
		most int
	}{
		"slow":    {answer{after: 4 * time.Second}, 15}, // One at a time.
		"failing": {answer{err: hedge.ErrNoAnswer}, 20}, // One for each renewal.
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				f.follow(script{"read": always(c.read)})
				l := f.holdMany()
				f.until(time.Minute)
				if len(l.lost) > 0 || len(f.sent("read")) > c.most || len(f.sent("renew")[0].keys) > batch.MaxSize {
					t.Fatalf("%d losses and %d reads; a renewal reads %d keys", len(l.lost), len(f.sent("read")), len(f.sent("renew")[0].keys))
				}
				f.follow(script{"read": always(answer{found: map[string]*mvccpb.KeyValue{"/p/1999": nil}})})
				if why := f.awaitLoss(l); !errors.Is(why, ErrRemoved) {
					t.Fatal(why)
				}
				f.wantTime("lost", time.Minute, time.Minute+4*time.Second+renewEvery)
			})
		})
	}
}
