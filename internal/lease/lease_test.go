package lease

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
)

func TestLockEndsNineTenthsOfATTLAfterTheLastGoodRenewalWasSent(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script.renewAfter = 2 * time.Second
		h := f.hold(ttl, "a")
		time.Sleep(4 * time.Second) // The renewal that was sent at 3 s is the last to be answered.
		f.with(func(s *script) { s.renewAfter = never })
		if time.Sleep(8*time.Second - 1); h.lost() != nil {
			t.Fatalf("lost early: %v", h.lost())
		}
		if time.Sleep(time.Nanosecond); h.lost() == nil || strings.Contains(h.lost().Error(), "paused") {
			t.Fatalf("at its deadline it has %v", h.lost())
		}
	})
}

func TestLeasePastItsDeadlineIsNeverRenewedOrUsedAgain(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script.renewAfter = never
		old := f.hold(ttl, "a")
		time.Sleep(9 * time.Second)
		f.with(func(s *script) { s.renewAfter, s.listed = 0, []string{"a"} })
		if f.hold(ttl, "b").ID() == old.ID() {
			t.Error("a new lock is on the lost lease")
		}
		time.Sleep(time.Minute)
		f.wantDeleted() // Its work may still be running.
		f.with(func(*script) {
			if n := f.renewals[old.ID()]; n != 1 {
				t.Errorf("it had %d renewals", n)
			}
		})
	})
}

func TestSuspendIsNoticedWithin250msOfWaking(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		h := f.hold(ttl, "a")
		time.Sleep(time.Second + time.Millisecond)
		f.asleep.Add(int64(8 * time.Second))
		if time.Sleep(time.Millisecond); !h.Over() {
			t.Error("its term is not over")
		}
		if time.Sleep(250 * time.Millisecond); !strings.Contains(fmt.Sprint(h.lost()), "paused") {
			t.Errorf("it has %v", h.lost())
		}
	})
}

func TestShortSuspendBringsTheRenewalForward(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		h := f.hold(ttl, "a")
		f.with(func(*script) { f.asleep.Add(int64(8 * time.Second)) })
		if time.Sleep(time.Minute); h.lost() != nil {
			t.Error(h.lost())
		}
	})
}

func TestNewLockWaitsForALateRenewal(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script.renewAfter = 2 * time.Second
		f.hold(ttl, "a")
		time.Sleep(4 * time.Second)
		if term, err := f.hold(ttl, "b").Term(); err != nil || time.Until(term.ValidUntil()) < ttl/10*6 {
			t.Errorf("it has %v left: %v", time.Until(term.ValidUntil()), err)
		}
	})
}

func TestLeaseThatIsGoneEndsItsLocksAtOnce(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script.renewErr = store.ErrGone
		h := f.hold(ttl, "a")
		if time.Sleep(renewEvery); !errors.Is(h.lost(), store.ErrGone) || f.Len() != 0 {
			t.Errorf("it has %v", h.lost())
		}
	})
}

func TestRenewalsStopWhenTheEtcdClientIsClosed(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		h := f.hold(ttl, "a")
		f.with(func(s *script) { s.closed = true })
		time.Sleep(ttl)
		if why := h.lost(); !strings.Contains(fmt.Sprint(why), hedge.ErrClosed.Error()) || len(f.renewals) > 0 {
			t.Errorf("it has %v, after the renewals %v", why, f.renewals)
		}
	})
}

func TestLocksShareLeasesOf250KeysAndIdleLeasesGo(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		var all []*Reservation
		keys := map[clientv3.LeaseID]int{}
		for i := range 600 {
			all = append(all, f.reserve(ttl, fmt.Sprint(i)))
			keys[all[i].ID()]++
		}
		if all = append(all, f.reserve(2*time.Second, "short")); fmt.Sprint(keys) != "map[1:250 2:250 3:100]" {
			t.Fatalf("the leases have %v keys", keys)
		}
		for _, r := range all {
			r.Drop()
		}
		began := time.Now()
		for _, step := range []struct {
			at     time.Duration
			leases int
		}{{29 * time.Second, 4}, {34 * time.Second, 1}, {599 * time.Second, 1}, {604 * time.Second, 0}} {
			if time.Sleep(step.at - time.Since(began)); f.Len() != step.leases {
				t.Errorf("%d leases after %v; want %d", f.Len(), step.at, step.leases)
			}
		}
	})
}

func TestOnlyTheTTLsThatAreInUseAtOnceAreBounded(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		for i := range 1000 {
			f.reserve(ttl+time.Duration(i)*time.Second, "a").Drop()
		}
		if f.Len() > MaxTTLs {
			t.Errorf("%d leases", f.Len())
		}
		for i := range MaxTTLs {
			f.reserve(ttl+time.Duration(i)*time.Second, fmt.Sprint(i))
		}
		f.reserve(ttl, "a TTL that is in use")
		if _, err := f.Reserve(t.Context(), time.Now(), time.Hour, []string{"b"}, []string{"b"}); !errors.Is(err, ErrTooManyTTLs) {
			t.Errorf("one more gave %v", err)
		}
	})
}

func TestShortTTLIsRenewedInTime(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		h := f.hold(2*time.Second, "a")
		if time.Sleep(time.Minute); h.lost() != nil || f.renewals[h.ID()] != 100 {
			t.Errorf("%v renewals: %v", f.renewals, h.lost())
		}
	})
}

func TestDetachedLeaseIsUsedAgainOnlyOnceItsRecordHasLeft(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		detach := func(ttl time.Duration, keys ...string) clientv3.LeaseID {
			d, err := f.ForDetach(t.Context(), ttl)
			if err != nil {
				t.Fatal(err)
			}
			for _, key := range keys {
				f.put(key, d.ID, token)
			}
			f.Reuse(d, keys)
			return d.ID
		}
		first := detach(ttl, "a", "a's note")
		if detach(ttl, "b") == first || len(f.renewals) > 0 {
			t.Fatalf("a lease in use was taken or renewed: %v", f.renewals)
		}
		f.with(func(s *script) { delete(s.found, "a") })
		if detach(2*ttl, "c") == first || detach(ttl, "d") != first {
			t.Fatal("the empty lease did not go to the next grant with its TTL")
		}
		f.wantDeleted("a's note")

		f.with(func(s *script) { delete(s.found, "d") })
		if time.Sleep(ttl); detach(ttl, "e") == first {
			t.Fatal("a lease that may have lapsed was taken")
		}
	})
}

func TestLapsingLeaseThatFailsAfterItsCallerLeftIsMadeAgain(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script.grantAfter, f.script.grantErr = 2*time.Second, hedge.ErrNoAnswer
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		until := time.Now().Add(time.Minute)
		if _, _, err := f.Lapsing(ctx, until); err == nil {
			t.Fatal("it outlasted its context")
		}
		time.Sleep(2 * time.Second)
		f.with(func(s *script) { s.grantErr = nil })
		for range 2 {
			if id, _, err := f.Lapsing(t.Context(), until); id != 2 || err != nil {
				t.Fatalf("lease %d: %v", id, err)
			}
		}
	})
}
