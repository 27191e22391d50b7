package lease

import (
	"errors"
	"math"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
)

var lostReply = answer{err: hedge.ErrNoAnswer, unknown: true}

func guardAt(r *Reservation, version int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.Version(r.lease.guard), "=", version)
}

func TestUnknownOutcomeRaisesTheGuardAtOnceEvenUnderALockThatWasGranted(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"put": always(answer{unknown: true})})
		r := f.hold(f.reserve("/p/a", false)).Reservation
		put, raise := f.wantSent("put", 1)[0], f.wantSent("raise", 1)[0]
		if !put.compares(guardBelow(r, 1)) || put.lease != r.ID() || !raise.compares(guardAt(r, 0)) || raise.lease != r.ID() {
			t.Fatalf("sent %+v, and then %+v", put.change, raise.change)
		}
		f.until(time.Minute)
		f.wantSent("raise", 1)
		f.wantSent("delete", 0)
	})
}

func TestGrantThatMeetsARecordOnItsOwnLeaseRaisesTheGuard(t *testing.T) {
	for name, c := range map[string]struct{ offset, raises int }{"its own": {0, 1}, "a rival's": {1, 0}} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				r := f.reserve("/p/a", false)
				found := []*mvccpb.KeyValue{{Lease: int64(r.ID()) + int64(c.offset)}}
				f.follow(script{"put": always(answer{outcome: &store.Outcome{Found: found}})})
				if err := f.put(r); err != nil {
					t.Fatal(err)
				}
				f.wantSent("raise", c.raises)
			})
		})
	}
}

func TestOneRaiseServesManyUnknownOutcomesAndNeverComesUnderALiveRequest(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		same := f.onOneLease("/p/a", "/p/b", "/p/c", "/p/live", "/p/new")
		answers := map[string]answer{"/p/live": {after: 2 * time.Second}, "/p/new": {after: 4 * time.Second}}
		f.follow(script{"put": func(r request) answer {
			if a, ok := answers[r.keys[0]]; ok {
				return a
			}
			return answer{after: time.Duration(r.n) * time.Millisecond, err: hedge.ErrNoAnswer, unknown: true}
		}})
		var wg sync.WaitGroup
		defer wg.Wait()
		for _, r := range same[:4] {
			wg.Go(func() { _ = f.put(r) })
		}
		f.until(time.Second)
		wg.Go(func() { _ = f.put(same[4]) })
		if newer := f.wantSent("put", 5)[4]; !newer.compares(guardBelow(same[4], 2)) {
			t.Errorf("a new request has the old bound: %+v", newer.change)
		}
		f.until(20 * time.Second)
		if raise := f.wantSent("raise", 1)[0]; raise.at != 2*time.Second {
			t.Errorf("raised at %v; the last older request was answered at 2s", raise.at)
		}
	})
}

func TestUnknownOutcomeDuringARaiseGetsARaiseOfItsOwnAfterIt(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		same := f.onOneLease("/p/a", "/p/b")
		f.follow(script{"put": always(lostReply), "raise": always(answer{after: time.Second})})
		for _, r := range same {
			_ = f.put(r)
			f.wantSent("raise", 1)
		}
		f.awaitClear(drop(same[1]))
		f.wantTime("cleared", 2*time.Second, 2*time.Second)
		if second := f.wantSent("raise", 2)[1]; second.at != time.Second || !second.compares(guardAt(same[0], 1)) {
			t.Fatalf("sent %+v at %v", second.change, second.at)
		}
	})
}

func TestKeyOfAnUnknownOutcomeIsDeletedBeforeAndAfterTheRaiseAndReservedUntilThen(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"put": always(lostReply), "raise": always(answer{after: time.Second})})
		r := f.reserve("/p/a", false)
		_ = f.put(r)
		cleared := drop(r)
		if f.reserve("/p/a", false).ID() == r.ID() || isClosed(cleared) {
			t.Fatal("the key is free on its lease while a request may still put it")
		}
		f.awaitClear(cleared)
		deletes, ours := f.wantSent("delete", 2), store.OnLease("/p/a", r.ID())
		if d := deletes[0]; d.at != 0 || !d.compares(ours) || !d.compares(guardBelow(r, 1)) {
			t.Errorf("first sent %+v at %v", d.change, d.at)
		}
		if d := deletes[1]; d.at != time.Second || !d.compares(ours) || !d.compares(putBy(raisedAt)) {
			t.Errorf("then sent %+v at %v", d.change, d.at)
		}
		if f.reserve("/p/a", false).ID() != r.ID() {
			t.Error("the lease is not used again")
		}
	})
}

func TestRaiseIsTriedUntilItIsAnsweredAndKnowsItsOwnWork(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"put": always(lostReply), "raise": func(r request) answer {
			if r.n <= 3 {
				return lostReply
			}
			return answer{outcome: &store.Outcome{Found: []*mvccpb.KeyValue{{Version: 1}}, Revision: raisedAt}}
		}})
		r := f.reserve("/p/a", false)
		_ = f.put(r)
		f.awaitClear(drop(r))
		f.wantTime("cleared", 3*hedgeDelay/2, 9*hedgeDelay/2)
		if f.wantSent("raise", 4); f.reserve("/p/a", false).ID() != r.ID() {
			t.Fatal("the lease is not used again")
		}
	})
}

func TestOutOfSpaceTheNameIsFreedAndRenewalsGoOnButTheLeaseTakesNoMore(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		same := f.onOneLease("/p/held", "/p/a")
		held, full := f.hold(same[0]), always(answer{err: rpctypes.ErrNoSpace, unknown: true})
		f.follow(script{"put": full, "raise": full})
		_ = f.put(same[1])
		cleared := drop(same[1])
		f.wantSent("delete", 1)
		for _, key := range []string{"/p/b", "/p/c", "/p/d", "/p/e", "/p/f"} {
			if f.reserve(key, true).ID() == held.ID() {
				t.Fatal("the lease takes further keys")
			}
		}
		f.until(time.Minute)
		if n := len(f.sent("raise")); n > 41 || len(held.lost) > 0 || len(f.sent("delete")) < 20 {
			t.Fatalf("%d raises, %d deletes and %d losses", n, len(f.sent("delete")), len(held.lost))
		}
		f.follow(nil)
		f.awaitClear(cleared)
	})
}

func TestLeaseWhoseGuardWasTamperedWithEndsButNotUnderItsLocks(t *testing.T) {
	for name, s := range map[string]script{
		"deleted": {"put": always(lostReply), "raise": always(answer{outcome: &store.Outcome{Found: make([]*mvccpb.KeyValue, 1)}})},
		"lowered": {"put": always(lostReply), "raise": always(answer{outcome: &store.Outcome{Found: []*mvccpb.KeyValue{{}}}})},
		"written": {"put": always(answer{outcome: &store.Outcome{Found: make([]*mvccpb.KeyValue, 1)}})},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				same := f.onOneLease("/p/held", "/p/a")
				held := f.hold(same[0])
				if f.follow(s); !errors.Is(f.put(same[1]), hedge.ErrUnavailable) {
					t.Fatal("the grant did not fail")
				}
				f.awaitClear(drop(same[1]))
				if d := f.sent("delete"); len(d) > 0 && !d[len(d)-1].compares(putBy(math.MaxInt64-1)) {
					t.Fatalf("the last delete is bounded by a raise that did not happen: %+v", d[len(d)-1].change)
				}
				f.until(time.Minute)
				if f.wantLeases(4); len(held.lost) > 0 || f.reserve("/p/a", true).ID() == held.ID() {
					t.Fatal("the lock was lost, or the lease is used again")
				}
				f.wantLeases(5)
				drop(held.Reservation)
				f.wantLeases(4)
			})
		})
	}
}

func TestLateCopyOfADetachedGrantIsDeletedButNotTheGrant(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"put": always(answer{unknown: true}), "raise": always(answer{after: time.Second})})
		l := f.hold(f.reserve("/p/a", false))
		if err := l.Detach(); err != nil {
			t.Fatal(err)
		}
		f.until(time.Minute)
		d := f.wantSent("delete", 1)[0]
		if d.at != time.Second || !d.compares(clientv3.Compare(clientv3.ModRevision("/p/a"), ">", token)) {
			t.Fatalf("sent %+v at %v", d.change, d.at)
		}
	})
}

func TestLeaseNotFoundIsBelievedOnlyIfTheRightClusterAgrees(t *testing.T) {
	for name, c := range map[string]struct {
		known    bool
		refusals int
		want     error
	}{
		"revoked":              {false, 1, ErrEnded},
		"a stray member":       {true, 2, nil},
		"nothing but the same": {true, 1000, hedge.ErrUnavailable},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				same := f.onOneLease("/p/held", "/p/a")
				held := f.hold(same[0])
				f.follow(script{"lookup": always(answer{state: &store.LeaseState{Known: c.known}}), "put": func(r request) answer {
					if r.n-1 <= c.refusals {
						return answer{err: rpctypes.ErrLeaseNotFound}
					}
					return answer{}
				}})
				err := f.put(same[1])
				if f.wantSent("raise", 0); !errors.Is(err, c.want) || (len(held.lost) == 0) != c.known {
					t.Fatalf("got %v, and %d losses", err, len(held.lost))
				}
			})
		})
	}
}

func TestUnknownOutcomeIsNotForgottenWhenTheGrantIsSentAgain(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.follow(script{"put": func(r request) answer {
			if r.n == 1 {
				return answer{err: rpctypes.ErrLeaseNotFound, unknown: true}
			}
			return answer{}
		}})
		f.hold(f.reserve("/p/a", false))
		f.wantSent("raise", 1)
	})
}

func TestRaiseThatCrossedTheQuotaIsFoundByARead(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		r, full := f.reserve("/p/a", false), always(answer{err: rpctypes.ErrNoSpace, unknown: true})
		f.follow(script{"put": full, "raise": full, "read": always(answer{found: map[string]*mvccpb.KeyValue{r.lease.guard: {Version: 1}}})})
		_ = f.put(r)
		f.awaitClear(drop(r))
		if deletes := f.sent("delete"); !deletes[len(deletes)-1].compares(putBy(readAt)) {
			t.Fatalf("the last delete was %+v", deletes[len(deletes)-1].change)
		}
	})
}

func TestAnsweredRequestCanBeVoidedEvenAfterItsEpoch(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		same := f.onOneLease("/p/a", "/p/b")
		for _, r := range same {
			_ = f.put(r)
		}
		for _, r := range same {
			r.Void()
			f.awaitClear(drop(r))
			f.wantSent("raise", 1)
		}
	})
}
