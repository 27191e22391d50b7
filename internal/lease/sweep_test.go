package lease

import (
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
)

func TestSweepDeletesOnlyWhatIsOnItsLeaseAndNotReserved(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		id := f.hold(ttl, "held").ID()
		f.reserve(ttl, "in flight")
		if _, err := f.Reserve(t.Context(), time.Now(), ttl, []string{"hint"}, nil); err != nil {
			t.Fatal(err)
		}
		for _, key := range []string{"in flight", "hint", "orphan"} {
			f.put(key, id, token)
		}
		f.put("a rival's", 99, token)
		f.with(func(s *script) { s.listed = []string{"held", "in flight", "hint", "orphan", "a rival's", "gone"} })
		time.Sleep(renewEvery)
		f.wantDeleted("orphan")
	})
}

func TestSweepLooksAtReservationsAfterItsRead(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.put("a", f.hold(ttl, "other").ID(), token)
		f.with(func(s *script) { s.listed, s.readAfter = []string{"a"}, time.Second })
		time.Sleep(renewEvery + time.Millisecond)
		f.reserve(ttl, "a")
		time.Sleep(time.Minute)
		f.wantDeleted()
	})
}

func TestAbandonedRecordIsDeletedWithoutTheListHoweverOftenThatFails(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.script.listErr, f.script.writeErr = rpctypes.ErrPermissionDenied, hedge.ErrNoAnswer
		f.hold(time.Hour, "a").Abandon(0)
		time.Sleep(time.Minute)
		f.with(func(s *script) { s.writeErr = nil })
		time.Sleep(5 * time.Second)
		f.wantDeleted("a")
	})
}

func TestSweepThatHasLongFailedTriesAgainWithinASecondAndAHalf(t *testing.T) {
	for i := range 20 { // So that the recovery meets each phase of the pauses.
		onFakeTime(t, func(_ *testing.T, f *fixture) {
			f.script.writeErr = hedge.ErrNoAnswer
			f.hold(time.Hour, "a").Abandon(0)
			time.Sleep(time.Minute + time.Duration(i)*200*time.Millisecond)
			f.with(func(s *script) { s.writeErr = nil })
			time.Sleep(1500*time.Millisecond + time.Microsecond)
			f.wantDeleted("a")
		})
	}
}

func TestAbandonedRecordIsDeletedFromTheLeaseThatItMovedTo(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		h := f.hold(ttl, "a")
		f.put("a", 99, token+1)
		<-h.Abandon(99)
		f.wantDeleted("a")
	})
}

func TestLeaseWhoseSweepsKeepFailingEndsAfterItsLocks(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script.listErr = rpctypes.ErrPermissionDenied
		old := f.hold(ttl, "a")
		time.Sleep(time.Minute)
		f.with(func(s *script) { s.listErr = nil })
		if f.hold(ttl, "b").ID() == old.ID() || old.lost() != nil {
			t.Fatalf("the new lock is on the old lease, or the old lock has %v", old.lost())
		}
		old.Drop()
		if time.Sleep(renewEvery + time.Millisecond); f.Len() != 1 {
			t.Errorf("%d leases", f.Len())
		}
	})
}

func TestLockEndsOnlyOnAReadThatCouldHaveSeenItsRecord(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		h, keys := f.hold(ttl, "a", "b"), []string{"a"}
		f.Check(keys, []store.Read{{Revision: token - 1}})
		h.SetBusy(true)
		f.Check(keys, []store.Read{{Revision: readAt}})
		if h.SetBusy(false); h.lost() != nil {
			t.Fatal(h.lost())
		}
		f.put("a", h.ID(), token+1) // A duplicate of the grant has put it back.
		if time.Sleep(renewEvery); !errors.Is(h.lost(), ErrRemoved) {
			t.Fatalf("it has %v", h.lost())
		}
		if f.Released(keys) != nil || f.Released([]string{"b"}) == nil {
			t.Error("it has not given up the lost name alone")
		}
	})
}

func TestSecondCallerAwaitsARequestInFlight(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		keys := []string{"a"}
		for _, c := range []struct {
			answered, took time.Duration
			want           error
		}{{time.Second, time.Second, ErrAgain}, {never, hedge.Timeout, hedge.ErrNoAnswer}} {
			began := time.Now()
			defer time.AfterFunc(c.answered, f.reserve(ttl, "a").Drop).Stop()
			if _, err := f.Reserve(t.Context(), began, ttl, keys, keys); !errors.Is(err, c.want) || time.Since(began) != c.took {
				t.Errorf("%v after %v", err, time.Since(began))
			}
		}
	})
}

func TestStreamOfAbandonedKeysDoesNotStarveTheList(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		id := f.hold(ttl, "held").ID()
		f.put("orphan", id, token)
		f.with(func(s *script) { s.listed, s.readAfter = []string{"orphan"}, time.Second })
		for range 100 {
			f.reserve(ttl, "timed out").Abandon(0)
			time.Sleep(300 * time.Millisecond)
		}
		if f.wantDeleted("orphan"); f.hold(ttl, "next").ID() != id {
			t.Error("the lease was retired")
		}
	})
}

func TestAbandonedRecordStaysASuspectWhileAnotherCallHasItsKeyInFlight(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.script.readAfter = time.Millisecond
		f.hold(time.Hour, "a").Abandon(0)
		next := f.reserve(time.Hour, "a")
		time.Sleep(time.Second)
		f.wantDeleted()
		next.Drop()
		time.Sleep(2 * time.Second)
		f.wantDeleted("a")
	})
}

func TestAbandonedRecordIsStillDeletedIfTheClientClosesWhileAnotherCallHasItsKey(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.script.readAfter = time.Millisecond
		f.hold(time.Hour, "a").Abandon(0)
		next := f.reserve(time.Hour, "a")
		f.end()
		time.Sleep(10 * time.Millisecond)
		next.Drop()
		time.Sleep(10 * time.Millisecond)
		f.wantDeleted("a")
	})
}

func TestSweepIsOverdueATTLAfterAKeyWasAbandoned(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script.writeErr = hedge.ErrNoAnswer
		f.hold(ttl, "a").Abandon(0)
		if time.Sleep(ttl + tickEvery + time.Millisecond); f.Has(ttl) {
			t.Error("the lease still takes new locks")
		}
	})
}

func TestSweepIsOverdueFromWhenItsRenewalWasDue(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script.listErr, f.script.renewAfter = rpctypes.ErrPermissionDenied, 2*time.Second
		f.hold(ttl, "a")
		if time.Sleep(renewEvery + ttl + tickEvery + time.Millisecond); f.Has(ttl) {
			t.Error("the lease still takes new locks")
		}
	})
}
