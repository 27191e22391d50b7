package test

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock"
)

func (r *rig) counts(want etcdlock.Stats) {
	r.t.Helper()
	got := r.Stats()
	got.Leases, got.LongestHold = 0, 0
	equal(r.t, "the Stats", got, want)
}

func TestStatsCountLocksHoweverTheyEnd(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	released, detached, byGrant, removed, closed := r.lock("a"), r.lock("b"), r.lock("c"), r.lock("d"), r.lock("e")
	set, one := r.begin(byDoAll("f", "g", "h")), r.begin(byDoAny("i", "j"))
	r.counts(etcdlock.Stats{Held: 9, Granted: 9})

	noError(t, released.Release(t.Context()))
	noError(t, released.Release(t.Context()))
	noError(t, one.finish())
	r.counts(etcdlock.Stats{Held: 7, Granted: 9})

	_, err := detached.Detach()
	noError(t, err)
	equal(t, "the leases after Detach", r.Stats().Leases, 1)
	_, err = r.Renew(t.Context(), detached.Grant())
	noError(t, err)
	noError(t, r.Release(t.Context(), detached.Grant()))
	isError(t, r.Release(t.Context(), detached.Grant()), etcdlock.ErrLost)
	r.counts(etcdlock.Stats{Held: 6, Granted: 9})

	noError(t, r.Release(t.Context(), byGrant.Grant()))
	r.deleteRecord("d")
	r.deleteRecord("g")
	awaitEnd(t, byGrant, etcdlock.ErrLost)
	isError(t, removed.Release(t.Context()), etcdlock.ErrLost) // Whether or not the watch has told of it yet.
	isError(t, removed.Release(t.Context()), etcdlock.ErrLost)
	isError(t, set.finish(), etcdlock.ErrLost)
	r.counts(etcdlock.Stats{Held: 1, Granted: 9, Lost: 5})

	noError(t, r.Close())
	noError(t, closed.Release(t.Context()))
	equal(t, "the Stats after Close", r.Stats(), etcdlock.Stats{Granted: 9, Lost: 5})
}

func TestStatsCountEachCallThatWaitsOrIsRefused(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	first := r.rival().lock("x")
	_, err := r.TryAcquire(t.Context(), "x")
	isError(t, err, etcdlock.ErrHeld)
	isError(t, r.Do(t.Context(), "x", nothing, etcdlock.WithMaxWait(0)), etcdlock.ErrHeld)
	r.counts(etcdlock.Stats{Refused: 2})

	ctx, giveUp := context.WithCancel(t.Context())
	gaveUp := later(func() error { return together(20, func(int) error { return r.Do(ctx, "x", nothing) })[0] })
	patient := r.acquireLater(within(t, soon), "x")
	eventually(t, "21 waiters", func() bool { return r.Stats().Waiting == 21 })
	giveUp()
	_ = gaveUp()
	_ = r.Do(t.Context(), "x", nothing, etcdlock.WithMaxWait(time.Millisecond))
	r.counts(etcdlock.Stats{Waiting: 1, Refused: 2, GaveUp: 21})

	noError(t, first.Release(t.Context()))
	_, err = patient()
	noError(t, err)
	cutOff := r.acquireLater(t.Context(), "x")
	eventually(t, "a waiter", func() bool { return r.Stats().Waiting == 1 })
	noError(t, r.Close())
	_, err = cutOff()
	isError(t, err, etcdlock.ErrClosed)
	r.counts(etcdlock.Stats{Granted: 1, Refused: 2, GaveUp: 21})
}

func TestStatsCountARenewalFailureForEachLock(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{RenewEvery: 100 * time.Millisecond})
	j := r.begin(byDoAll("x", "y"))
	r.intercept(func(_ context.Context, request string, _ any) error {
		if request == "Read" {
			return rpctypes.ErrGRPCPermissionDenied
		}
		return nil
	})
	r.awaitEvents(etcdlock.EventRenewalFailed, 4)
	noError(t, errors.Join(j.finish(), r.Close()))
	r.counts(etcdlock.Stats{Granted: 2, RenewalFailures: int64(len(r.reported(etcdlock.EventRenewalFailed)))})
}

func TestLongestHoldIsOfTheOldestLockThatIsHeldNow(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	type hold struct {
		lock           *etcdlock.Lock
		asked, granted time.Time
	}
	var holds []hold
	for _, name := range numbered("", 5) {
		asked := time.Now()
		holds = append(holds, hold{r.lock(name), asked, time.Now()})
	}
	for _, h := range holds {
		least, got, most := time.Since(h.granted), r.Stats().LongestHold, time.Since(h.asked)
		if got < least || got > most {
			t.Fatalf("LongestHold is %v; want from %v to %v", got, least, most)
		}
		noError(t, h.lock.Release(t.Context()))
	}
	equal(t, "LongestHold with no lock", r.Stats().LongestHold, 0)
}
