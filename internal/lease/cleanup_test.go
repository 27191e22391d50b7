package lease

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
)

func TestRecordWhoseReleaseFailedIsDeletedOnceEtcdIsBack(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		l := f.hold(f.reserve("/p/a", false))
		f.follow(script{"delete": always(lostReply)})
		cleared := l.Drop(token, time.Time{})
		if f.until(5 * time.Second); isClosed(cleared) || l.Drop(0, time.Time{}) != cleared {
			t.Fatal("the clean-up gave up, or a second Drop counted")
		}
		f.follow(nil)
		f.awaitClear(cleared)
		f.wantTime("cleared", 5*time.Second, 5*time.Second+2*hedgeDelay)
		deletes := f.sent("delete")
		for _, d := range deletes {
			if len(deletes) > 35 || !d.compares(store.OnLease("/p/a", l.ID())) || !d.compares(putBy(token)) {
				t.Fatalf("sent %d like %+v", len(deletes), d.change)
			}
		}
		if f.until(time.Minute); f.reserve("/p/a", false).ID() != l.ID() {
			t.Fatal("the lease is not used again")
		}
	})
}

func TestLeaseEndsIfItsRecordCannotBeDeletedForATTL(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.follow(script{"delete": always(answer{err: rpctypes.ErrPermissionDenied})})
		cleared := f.hold(f.reserve("/p/a", false)).Drop(token, time.Time{})
		f.until(ttl - 1)
		f.wantLeases(1)
		f.until(ttl)
		f.wantLeases(0)
		f.awaitClear(cleared)
		f.wantTime("gave up", 2*ttl, 2*ttl+2*renewEvery)
	})
}

func TestRecordIsNotDeletedBeforeItsMinimumHoldIsOver(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.awaitClear(f.hold(f.reserve("/p/a", false)).Drop(token, f.began.Add(20*time.Second)))
		if d := f.wantSent("delete", 1)[0]; d.at != 20*time.Second {
			t.Fatalf("deleted at %v", d.at)
		}
		f.hold(f.reserve("/p/a", false)).Drop(token, f.began.Add(time.Hour))
		f.close()
		f.wantTime("closed", 20*time.Second, 20*time.Second)
		f.wantSent("delete", 1)
	})
}

func TestRecordOfALeaseThatPassedItsDeadlineIsStillDeleted(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.follow(script{"renew": always(answer{after: never})})
		l := f.hold(f.reserve("/p/a", false))
		_ = f.awaitLoss(l)
		f.awaitClear(l.Drop(token, time.Time{}))
		f.wantSent("delete", 1)
	})
}

func TestCloseSeesCleanUpThroughWhileEtcdAnswersAndGivesASilentOneASecond(t *testing.T) {
	for name, c := range map[string]struct{ each, least, most time.Duration }{
		"slow":   {900 * time.Millisecond, hedgeDelay + 1800*time.Millisecond, hedgeDelay + 1800*time.Millisecond},
		"silent": {never, time.Second, 1100 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(_ *testing.T, f *fixture) {
				slow := always(answer{after: c.each})
				f.follow(script{"put": always(lostReply), "raise": slow, "delete": slow})
				r := f.reserve("/p/a", false)
				_ = f.put(r)
				drop(r)
				f.wantSent("delete", 1)
				f.close()
				f.wantTime("closed", c.least, c.most)
			})
		})
	}
}

func TestSweepDeletesAResentRecordAndNothingElse(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		same := f.onOneLease("/p/held", "/p/resent")
		held := f.hold(same[0])
		drop(f.hold(same[1]).Reservation)
		gone := map[string]*mvccpb.KeyValue{"/p/released": nil, "/p/taken": {Lease: 1}}
		f.follow(script{"read": always(answer{found: gone}), "lookup": func(request) answer {
			return answer{state: &store.LeaseState{
				Known: true, Keys: []string{held.lease.guard, "/elsewhere", "/p/held", "/p/released", "/p/taken", "/p/resent"},
			}}
		}})
		f.until(30*time.Second - 1)
		f.wantSent("lookup", 0)
		f.until(31 * time.Second)
		f.wantSent("raise", 1)
		deletes := f.sent("delete")
		if len(deletes) == 0 || slices.ContainsFunc(deletes, func(d request) bool { return d.keys[0] != "/p/resent" }) {
			t.Fatalf("deleted %+v", deletes)
		}
	})
}

func TestSweepSparesAKeyThatIsReservedWhileItReads(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		drop(f.reserve("/p/a", false))
		f.follow(script{
			"lookup": always(answer{state: &store.LeaseState{Known: true, Keys: []string{"/p/a"}}}),
			"read":   always(answer{after: time.Second}),
		})
		f.until(30 * time.Second)
		f.wantSent("read", 1)
		f.hold(f.reserve("/p/a", false))
		f.until(40 * time.Second)
		f.wantSent("delete", 0)
	})
}

func TestSweepsComeEveryTenRenewalsInUseAndGrowRareAfterIt(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		for f.now() < 2*time.Minute {
			drop(f.reserve("/p/a", false))
			f.until(f.now() + time.Second)
		}
		f.wantSent("lookup", 4)
		f.reserve("/p/a", false)
		f.until(time.Hour)
		f.wantSent("lookup", 4+14) // After 30 s, and then after twice as long each time, up to 5 minutes.
	})
}

func TestSweepIsRepeatedAfterAnOutageAndEndsTheLeaseIfItIsRefused(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		drop(f.reserve("/p/a", false))
		f.follow(script{"lookup": always(answer{err: hedge.ErrNoAnswer})})
		f.until(33 * time.Second)
		f.wantSent("lookup", 2)
		f.wantLeases(1)
		f.follow(script{"lookup": always(answer{err: rpctypes.ErrPermissionDenied})})
		f.until(36 * time.Second)
		f.wantLeases(0)
	})
}

func TestIdleLeaseIsNotLentWhileItsSweepDeletesAKey(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		swept := f.reserve("/p/a", false)
		drop(swept)
		f.follow(script{
			"lookup": always(answer{state: &store.LeaseState{Known: true, Keys: []string{"/p/a"}}}),
			"raise":  always(answer{after: time.Second}),
		})
		f.until(30 * time.Second)
		if f.wantSent("raise", 1); f.reserve("/p/a", false).ID() == swept.ID() {
			t.Fatal("the key is reserved twice")
		}
	})
}

func TestSweepFollowsAnOutageWhichMayHaveBeenARestore(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		drop(f.reserve("/p/a", false))
		f.follow(script{"renew": always(lostReply)})
		f.until(4 * time.Second)
		f.follow(nil)
		f.until(5 * time.Second)
		f.wantSent("lookup", 0)
		f.until(8 * time.Second) // The next renewal has gone well.
		f.wantSent("lookup", 1)
	})
}

func TestCloseGivesACleanUpThatEtcdRefusesOneMoreTry(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.follow(script{"delete": always(answer{after: 100 * time.Millisecond, err: rpctypes.ErrPermissionDenied})})
		f.hold(f.reserve("/p/a", false)).Drop(token, time.Time{})
		f.until(time.Second)
		f.close()
		f.wantSent("delete", 2)
		f.wantTime("closed", 1100*time.Millisecond, 1100*time.Millisecond)
	})
}

// pausedRead runs a function between the answer to a read and its use.
type pausedRead struct {
	Store
	meanwhile func()
}

func (p pausedRead) Read(ctx context.Context, keys ...string) ([]store.Read, error) {
	defer p.meanwhile()
	return p.Store.Read(ctx, keys...)
}

func TestSweepSparesARecordThatIsDetachedWhileItReads(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		taken := make(chan *lock, 1)
		f.pool.cfg.Store = pausedRead{f, func() {
			if err := (<-taken).Detach(); err != nil {
				t.Error(err)
			}
		}}
		drop(f.reserve("/p/a", false))
		f.follow(script{"lookup": always(answer{state: &store.LeaseState{Known: true, Keys: []string{"/p/a"}}})})
		f.until(30 * time.Second)
		f.wantSent("read", 1)
		taken <- f.hold(f.reserve("/p/a", false))
		// The one delete is that of any Detach from a lease that was used before, and spares the grant.
		if d := f.wantSent("delete", 1)[0]; !d.compares(clientv3.Compare(clientv3.ModRevision("/p/a"), ">", token)) {
			t.Fatalf("sent %+v", d.change)
		}
	})
}

func TestSlowRenewalIsNotFollowedByALookUpOfEachLease(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		var all []*Reservation
		for range 100 {
			all = append(all, f.reserve("/p/a", false))
		}
		for _, r := range all {
			drop(r)
		}
		f.follow(script{"renew": always(answer{after: 3500 * time.Millisecond})})
		f.until(14 * time.Second)
		f.wantLeases(100)
		if n := len(f.sent("lookup")); n > 0 {
			f.t.Fatalf("%d look-ups in 14 s, where a quick etcd gets none", n)
		}
	})
}

func TestReservationWhoseCleanUpWasGivenUpIsSettledOnlyByItsLeasesEnd(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"renew": always(answer{after: never}), "delete": always(answer{after: never})})
		l := f.hold(f.reserve("/p/a", false))
		_ = f.awaitLoss(l)
		f.awaitClear(l.Drop(token, time.Time{}))
		for _, alive := range []bool{true, false} {
			f.follow(script{"lookup": always(answer{state: &store.LeaseState{Known: alive}})})
			if err := l.Settle(t.Context()); errors.Is(err, hedge.ErrUnavailable) != alive {
				t.Errorf("with the lease alive: %v, got %v", alive, err)
			}
		}
	})
}
