package lease

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
)

// burst has n callers, in order, reserve a key each. It returns when all have been through then.
func (f *fixture) burst(n int, share bool, then func(i int, r *Reservation, err error)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() {
			r, err := f.pool.Reserve(f.t.Context(), []string{fmt.Sprint("/p/", i)}, share)
			then(i, r, err)
		})
		synctest.Wait()
	}
	wg.Wait()
}

func leasesOf(requests []request) map[clientv3.LeaseID]int {
	ids := map[clientv3.LeaseID]int{}
	for _, r := range requests {
		ids[r.lease]++
	}
	return ids
}

func (f *fixture) makeIdle(n int) {
	all := make([]*Reservation, n)
	for i := range all {
		all[i] = f.reserve("/p/a", false)
	}
	for _, r := range all {
		drop(r)
	}
}

func TestCallerWhoComesOnceAMinuteNeedsOneLeaseAndOneRequestEachTime(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		for i := range 30 {
			f.until(time.Duration(i) * time.Minute)
			drop(f.hold(f.reserve("/p/a", i%2 == 0)).Reservation)
		}
		f.wantSent("grant", 1)
		f.wantSent("put", 30)
		f.wantSent("raise", 0)
		f.wantSent("delete", 0)
	})
}

func TestIdleLeasesGoOneInThirtySecondsAndTheLastAfterTenMinutesAndThenAllIsSilent(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.makeIdle(9)
		for left, last := 9, time.Duration(0); left > 1; {
			f.until(f.now() + time.Second)
			if gap := f.now() - last; f.pool.Len() < left {
				if left, last = left-1, f.now(); gap < 14*time.Second {
					t.Fatalf("a lease went %v after the one before", gap)
				}
			} else if gap > 46*time.Second {
				t.Fatalf("none of %d leases went in %v", left, gap)
			}
		}
		f.until(10*time.Minute - time.Second)
		f.wantLeases(1)
		f.until(10*time.Minute + time.Second)
		f.wantLeases(0)
		renewals, lookups := len(f.sent("renew")), len(f.sent("lookup"))
		f.until(time.Hour)
		f.wantSent("renew", renewals)
		f.wantSent("lookup", lookups)
	})
}

func TestManyIdleLeasesAreSpreadOverTenMinutes(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.makeIdle(60)
		for left := 60; f.now() <= 10*time.Minute; left = f.pool.Len() {
			if f.until(f.now() + 5*time.Second); left-f.pool.Len() > 1 {
				t.Fatalf("%d leases went in the 5 s before %v", left-f.pool.Len(), f.now())
			}
		}
		f.wantLeases(0)
	})
}

func TestSteadyCallerKeepsOneLeaseBusySoThatTheOthersGo(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.makeIdle(4)
		for range 200 {
			drop(f.hold(f.reserve("/p/a", false)).Reservation)
			f.until(f.now() + time.Second)
		}
		if f.wantLeases(1); len(leasesOf(f.sent("put"))) != 1 {
			t.Fatalf("used %v", leasesOf(f.sent("put")))
		}
	})
}

func TestHeldLeaseIsNeverTrimmed(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.makeIdle(3)
		l := f.hold(f.reserve("/p/a", true))
		f.until(15 * time.Minute)
		f.wantLeases(1)
		if term, err := l.Term(); err != nil || term.Over(time.Now()) {
			t.Fatalf("got %v, %v", term, err)
		}
	})
}

func TestBurstIsServedInTurnByFourLeaseGrantsAtATime(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"grant": always(answer{after: slowGrant})})
		f.burst(80, false, func(i int, _ *Reservation, err error) {
			if want := time.Duration(i/4+1) * slowGrant; err != nil || f.now() != want {
				t.Errorf("caller %d was served at %v, not %v: %v", i, f.now(), want, err)
			}
		})
		if ids := leasesOf(f.wantSent("grant", 80)); len(ids) != 80 {
			t.Fatalf("%d leases for 80 locks that do not share", len(ids))
		}
	})
}

func TestWaiterTakesALeaseThatComesBackFirst(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		first := f.reserve("/p/a", false)
		f.follow(script{"grant": always(answer{after: never})})
		time.AfterFunc(time.Second, func() { drop(first) })
		if f.reserve("/p/b", false).ID() != first.ID() {
			t.Fatal("got another lease")
		}
		f.wantTime("served", time.Second, time.Second)
	})
}

func TestSharedLocksAreSpreadEvenlyOverFourLeasesThatNoOtherLockUses(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		alone := f.reserve("/p/alone", false)
		f.follow(script{"grant": always(answer{after: time.Millisecond})})
		f.burst(200, true, func(_ int, r *Reservation, err error) {
			if err != nil || f.put(r) != nil {
				t.Error(err)
			}
		})
		f.wantSent("grant", 5)
		ids := leasesOf(f.sent("put"))
		for id, n := range ids {
			if n != 50 || id == alone.ID() {
				t.Fatalf("the locks are on %v, and one has %d to itself", ids, alone.ID())
			}
		}
		if ids[f.reserve("/p/later", false).ID()] > 0 {
			t.Fatal("a lock that must be alone is on a shared lease")
		}
		if !f.pool.Shares([]string{"/p/x", "/p/0"}) || f.pool.Shares([]string{"/p/alone"}) {
			t.Fatal("Shares is wrong")
		}
	})
}

func TestOneKeyIsNeverReservedTwiceOnALease(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		on := map[clientv3.LeaseID]*Reservation{}
		for range 4 {
			r := f.reserve("/p/a", true)
			on[r.ID()] = r
		}
		if len(on) != 4 {
			t.Fatalf("four reservations of one key are on %d leases", len(on))
		}
		other := f.reserve("/p/b", true)
		time.AfterFunc(time.Second, func() { drop(on[other.ID()]) })
		if f.reserve("/p/a", true).ID() != other.ID() {
			t.Fatal("the fifth is on a lease that has the key")
		}
		f.wantTime("served", time.Second, time.Second)
	})
}

func TestNewcomersFailRatherThanHoldersWhileRenewalsAreBehind(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.hold(f.reserve("/p/a", false))
		f.follow(script{"renew": always(answer{err: hedge.ErrNoAnswer})})
		f.until(renewEvery)
		if _, err := f.pool.Reserve(t.Context(), []string{"/p/b"}, false); !errors.Is(err, hedge.ErrUnavailable) {
			t.Fatalf("got %v", err)
		}
		f.wantSent("grant", 1)
		f.follow(nil)
		f.reserve("/p/b", false)
		f.wantTime("served", 8*time.Second, 8*time.Second+2*hedgeDelay)
	})
}

func TestLargePoolGrowsSlowlyWhileEtcdIsSlowAndFailsNobody(t *testing.T) {
	const quick, slow = 400 * time.Millisecond, 600 * time.Millisecond
	for name, c := range map[string]struct {
		callers     int
		grant, want time.Duration
	}{
		"quick enough": {20, quick, 5 * quick},
		"few leases":   {12, slow, 3 * slow},
		"slow":         {20, slow, 5*slow + 2*3*time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				f.follow(script{"grant": always(answer{after: c.grant})})
				f.burst(c.callers, false, func(_ int, _ *Reservation, err error) {
					if err != nil {
						t.Error(err)
					}
				})
				f.wantTime("all served", c.want, c.want)
			})
		})
	}
}

func TestLoneCallerOnASlowLinkIsNotHeldBack(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		const trip = 600 * time.Millisecond
		f.follow(script{"grant": always(answer{after: trip}), "put": always(answer{after: trip})})
		for range 20 {
			f.hold(f.reserve("/p/a", false))
		}
		f.wantTime("all served", 40*trip, 40*trip)
	})
}

func TestSharersDoubleUpWhileEtcdIsSlow(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"grant": always(answer{after: time.Second})})
		first := f.reserve("/p/a", true)
		for range 8 {
			f.reserve("/p/b", false)
		}
		if f.reserve("/p/c", true).ID() != first.ID() {
			t.Fatal("a sharer got a new lease")
		}
		f.wantTime("served", 9*time.Second, 9*time.Second)
	})
}

func TestLostLeaseNoLongerHoldsGrowthBack(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.reserve("/p/a", false)
		f.follow(script{"renew": always(answer{after: never})})
		f.until(7 * time.Second)
		f.reserve("/p/b", false)
		f.wantTime("served", 9*time.Second, 9*time.Second)
	})
}

func TestOutageFailsAWholeQueueAfterFiveSecondsAndLeavesNoLeasesBehind(t *testing.T) {
	for name, failure := range map[string]answer{"silence": {after: never}, "errors": {after: time.Second, err: hedge.ErrNoAnswer}} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				f.follow(script{"grant": always(failure)})
				for round := range time.Duration(5) {
					f.burst(20, false, func(_ int, _ *Reservation, err error) {
						if !errors.Is(err, hedge.ErrUnavailable) || f.now() != (round+1)*5*time.Second {
							t.Errorf("got %v at %v", err, f.now())
						}
					})
				}
				f.follow(nil)
				f.until(time.Minute)
				f.reserve("/p/a", false)
				if ids := leasesOf(f.sent("grant")); len(ids) != 4 {
					t.Fatalf("%d IDs were asked for", len(ids))
				}
			})
		})
	}
}

func TestLeaseThatAnEarlierAttemptMadeIsTimedByARenewal(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"grant": always(answer{after: time.Second, err: rpctypes.ErrLeaseExist}), "renew": func(r request) answer {
			if r.n == 1 { // The right cluster does not have it.
				return answer{keepalive: &store.Keepalive{Term: raftTerm}}
			}
			return answer{after: time.Second}
		}})
		term, err := f.reserve("/p/a", false).Term()
		if renewals := f.wantSent("renew", 2); err != nil || term.From.Sub(f.began) != renewals[1].at {
			t.Fatalf("the term is from %v: %v", term.From.Sub(f.began), err)
		}
		if len(leasesOf(f.sent("grant"))) != 2 {
			t.Fatal("an ID that only a stray cluster has was asked for again")
		}
	})
}

func TestRefusedLeaseGrantEndsEveryWaitAtOnce(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"grant": always(answer{after: time.Second, err: rpctypes.ErrNoSpace})})
		f.burst(10, false, func(_ int, _ *Reservation, err error) {
			if !errors.Is(err, rpctypes.ErrNoSpace) || f.now() != time.Second {
				t.Errorf("got %v at %v", err, f.now())
			}
		})
		f.until(time.Minute)
		f.wantSent("grant", 4)
	})
}

func TestLeaseForACallerWhoLeftServesTheNext(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"grant": always(answer{after: time.Second})})
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if _, err := f.pool.Reserve(ctx, []string{"/p/a"}, false); !errors.Is(err, hedge.ErrNoAnswer) {
			t.Fatal(err)
		}
		f.wantTime("left", time.Millisecond, time.Millisecond)
		f.until(2 * time.Second)
		f.reserve("/p/a", false)
		f.wantSent("grant", 1)
	})
}

func TestClosedPoolIsSilent(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.makeIdle(2)
		f.hold(f.reserve("/p/a", false))
		f.reserve("/p/b", false)
		f.follow(script{"grant": always(answer{after: time.Second, racing: true})})
		left, leave := context.WithCancel(t.Context())
		leave()
		_, _ = f.pool.Reserve(left, []string{"/p/c"}, false)
		f.wantSent("grant", 3)
		f.close()
		f.wantTime("closed", 0, 0)
		f.until(time.Hour)
		f.wantLeases(0)
		f.wantSent("renew", 0)
		f.wantSent("delete", 0)
	})
}

func TestRivalTellsOtherPoolsLeasesFromItsOwn(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		a, b := int64(f.reserve("/p/a", false).ID()), int64(f.reserve("/p/b", false).ID())
		other := NewPool(Config{})
		other.owner = f.pool.owner ^ 1
		if a <= 0 || f.pool.Rival(a) != 0 || other.Rival(a) == 0 || other.Rival(a) != other.Rival(b) {
			t.Fatalf("leases %x and %x are of rival %d to their own Pool, and %d to another", a, b, f.pool.Rival(a), other.Rival(a))
		}
	})
}

func TestLapsingLeaseOutlastsItsTimeByUnderTwoSecondsAndIsSharedButNeverRenewed(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		for _, c := range []struct {
			until time.Duration
			grant int
			ttl   string
		}{
			{4100 * time.Millisecond, 0, "6s"}, {5900 * time.Millisecond, 0, "6s"}, {6100 * time.Millisecond, 1, "8s"},
			{3900 * time.Millisecond, 2, "5s"},
		} {
			id, err := f.pool.Lapsing(t.Context(), f.began.Add(c.until))
			if grant := f.wantSent("grant", c.grant+1)[c.grant]; err != nil || grant.lease != id || grant.keys[0] != c.ttl {
				t.Fatalf("until %v: got a lease of %v: %v", c.until, grant.keys, err)
			}
		}
		f.until(time.Minute)
		f.wantSent("renew", 0)
	})
}

func TestLeaseWhoseGrantTookLongerThanItsTermIsRenewedBeforeItIsUsed(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.pool.cfg.TTL = 2 * time.Second
		f.follow(script{"grant": always(answer{after: 1900 * time.Millisecond})})
		if _, err := f.reserve("/p/a", false).Term(); err != nil {
			t.Fatal(err)
		}
		f.wantSent("grant", 1)
	})
}

func TestLapsingLeaseThatIsAskedForAgainLastsOnlyTheTimeThatIsLeft(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"grant": always(lostReply)})
		if _, err := f.pool.Lapsing(t.Context(), f.began.Add(time.Hour)); !errors.Is(err, hedge.ErrUnavailable) {
			t.Fatal(err)
		}
		f.until(50 * time.Minute)
		f.follow(nil)
		_, err := f.pool.Lapsing(t.Context(), f.began.Add(time.Hour))
		if ttl := f.wantSent("grant", 2)[1].keys[0]; err != nil || ttl != "10m1s" {
			t.Fatalf("asked for %s: %v", ttl, err)
		}
	})
}

func TestSharerDoublesUpWhenNoFurtherLeaseIsToBeHad(t *testing.T) {
	for _, failing := range []string{"grant", "renew"} {
		onFakeTime(t, func(t *testing.T, f *fixture) {
			first := f.reserve("/p/a", true)
			f.follow(script{failing: always(lostReply)})
			if f.until(renewEvery); f.reserve("/p/b", true).ID() != first.ID() {
				t.Fatalf("got another lease while each %s fails", failing)
			}
			f.wantTime("served", renewEvery, renewEvery+hedgeDelay)
		})
	}
}

func TestSharerWhoWaitsForItsKeyHoldsUpNoOther(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		same := f.onOneLease("/p/a", "/p/b")
		var wg sync.WaitGroup
		defer wg.Wait()
		wg.Go(func() { _, _ = f.pool.Reserve(t.Context(), []string{"/p/a"}, true) })
		synctest.Wait()
		time.AfterFunc(time.Second, func() { drop(same[1]) })
		f.reserve("/p/b", true)
		f.wantTime("served", time.Second, time.Second)
	})
}
