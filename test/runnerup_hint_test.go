package test

// The life of a hint, and how little it can cost other callers. The tests that time a wait are not parallel, so that the
// time is the waiter's own.

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func TestHintIsOnTheWaitersLeaseDatesFromItsRefusalAndGoesWithItsGrant(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL}, nil).contender()
	r.put(r.key("x"), "rival")
	refusedAt := r.put("another user's", "")
	result := r.acquireLater(within(t, soon), "x")
	revision, err := strconv.ParseInt(string(r.awaitHint("x").Value[:16]), 16, 64)
	noError(t, err)
	equal(t, "the hint's revision", revision, refusedAt)
	r.awaitWatch()
	r.deleteRecord("x")
	lock, err := result()
	noError(t, err)
	atGrant, err := r.cluster.Client().Get(t.Context(), r.hintKey("x"), clientv3.WithRev(int64(lock.Token())))
	noError(t, err)
	equal(t, "the hints at the grant's revision", atGrant.Count, 0)
}

func TestTryAcquireTakesAFreeNameThatHasARunnerUp(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.plantHints("x")
	r.costs("Txn Txn", func() { noError(t, r.lock("x").Release(t.Context())) })
	equal(t, "the hint's being there still", r.hintOf("x") != nil, true)
}

// A grant that has waited out a runner-up deletes the hint. So a hint that is still there shows that the call did not wait.
func TestCallWithAShortLimitDoesNotFailBecauseOfAHint(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		passesTheHints := func(call func(*etcdlock.Client) error) {
			t.Helper()
			mostly(t, func() error {
				r := newRig(t, etcdlock.Config{TTL: longTTL})
				r.warm()
				r.plantHints("x", "y")
				if err := call(r.Client); err != nil || r.hintOf("x") != nil && r.hintOf("y") != nil {
					return err
				}
				return errors.New("the call waited for the runner-up")
			})
		}
		for _, limit := range []time.Duration{1, 200 * time.Millisecond} {
			passesTheHints(func(c *etcdlock.Client) error { return take(t.Context(), c, noWork, etcdlock.WithMaxWait(limit)) })
		}
		passesTheHints(func(c *etcdlock.Client) error { return take(within(t, 600*time.Millisecond), c, noWork) })
		passesTheHints(func(c *etcdlock.Client) error {
			if err := take(within(t, 80*time.Millisecond), c, noWork); !errors.Is(err, etcdlock.ErrUnavailable) {
				return err
			}
			return nil // A busy machine may not answer in so short a time, which is not the hint's doing.
		})
	})
}

func TestCallWithAShortLimitDoesNotFailBehindACallerThatIsGivingWay(t *testing.T) {
	for name, short := range map[string]func(*rig) (*etcdlock.Lock, error){
		"WithMaxWait": func(r *rig) (*etcdlock.Lock, error) {
			return r.Acquire(r.t.Context(), "x", etcdlock.WithMaxWait(200*time.Millisecond))
		},
		"deadline": func(r *rig) (*etcdlock.Lock, error) { return r.Acquire(within(r.t, 400*time.Millisecond), "x") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			mostly(t, func() error {
				r := newRig(t, etcdlock.Config{TTL: longTTL})
				r.warm()
				r.plantHints("x")
				r.acquireLater(t.Context(), "x")
				eventually(t, "the first caller to read again", func() bool { return r.keysRead() > 1 })
				_, err := short(r)
				return errors.Join(err, r.Close())
			})
		})
	}
}

// The first caller is behind a runner-up, and after a while it reads only about every 400 ms.
func TestCallWithAShortLimitTakesANameThatWasFreedWhileTheCallerBeforeItSlept(t *testing.T) {
	t.Parallel()
	mostly(t, func() error {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		r.warm()
		r.put(r.key("x"), "rival")
		r.put(r.hintKey("x"), "0")
		r.acquireLater(t.Context(), "x")
		eventually(t, "14 reads of the record and the hint", func() bool { return r.keysRead() >= 2*14 })
		r.deleteRecord("x")
		_, err := r.Acquire(within(t, 200*time.Millisecond), "x")
		return errors.Join(err, r.Close())
	})
}

func TestWaiterWhoseHintIsRefusedStillGetsTheLock(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.put(r.key("x"), "rival")
	r.onClaim(func(context.Context) error { return rpctypes.ErrGRPCNoSpace })
	result := r.acquireLater(within(t, soon), "x")
	eventually(t, "two requests for the hint", func() bool { return len(r.claims()) >= 2 })
	r.deleteRecord("x")
	_, err := result()
	noError(t, err)
}

func TestWaitingCallLeavesAFreeNameToItsRunnerUpForAboutASecond(t *testing.T) {
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		r.warm()
		mostly(t, func() error {
			r.plantHints("x", "y")
			waited := r.waitOf(take)
			if waited < aboutASecond/2 {
				t.Fatalf("it took the name after %v", waited)
			}
			return limited(t, "the wait", waited, aboutASecond)
		})
	})
}

func TestCallsWithShortLimitsDeleteAStaleHintBetweenThem(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		r.warm()
		r.plantHints("x", "y")
		eventually(t, "a hint to go", func() bool {
			noError(t, take(t.Context(), r.Client, noWork, etcdlock.WithMaxWait(500*time.Millisecond)))
			return r.hintOf("x") == nil || r.hintOf("y") == nil
		})
	})
}

func TestDoAnyTakesTheNameThatHasNoRunnerUp(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.plantHints("a", "b", "c")
	for range 5 {
		j := r.begin(byDoAny("a", "b", "c", "d"))
		equal(t, "the name", j.Name, "d")
		noError(t, j.finish())
	}
}

func TestRunnerUpThatIsPausedOrDeadDelaysAFreeNameOnce(t *testing.T) {
	mostly(t, func() error {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		lock, paused := r.lock("x"), r.contender()
		result := paused.acquireLater(within(t, 2*soon), "x")
		paused.awaitHint("x")
		paused.link.Cut()
		noError(t, lock.Release(t.Context()))
		waited := r.waitOf(byDo("x"))
		equal(t, "the hint's being gone", r.hintOf("x") == nil, true)
		again := r.waitOf(byDo("x"))
		paused.link.Heal()
		_, err := result()
		noError(t, err)
		return errors.Join(limited(t, "the first wait", waited, aboutASecond), limited(t, "the second", again, aboutASecond/2))
	})
}

// The lease is neither renewed nor ended during the test, so the call itself must have had its hints deleted.
func TestRunnerUpThatGivesUpTakesItsHintsAway(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"cancelled", "closed"} {
		r := newRig(t, etcdlock.Config{TTL: longTTL}).contender()
		r.put(r.key("x"), "rival")
		ctx, cancel := context.WithCancel(t.Context())
		result := later(func() error { return r.DoAll(ctx, []string{"x", "y"}, nothing) })
		r.awaitHint("x")
		if r.awaitHint("y"); how == "closed" {
			noError(t, r.Close())
			isError(t, result(), etcdlock.ErrClosed)
		}
		cancel()
		eventually(t, "the hints to go", func() bool { return r.hintOf("x") == nil && r.hintOf("y") == nil })
	}
}

func TestSweepRemovesAStrayHintAndKeepsALiveOne(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: 100 * time.Millisecond})
	r.put(r.key("x"), "rival")
	r.acquireLater(t.Context(), "x")
	live := r.awaitRunnerUp("x")
	for range 2 { // The second shows that the whole of the first sweep is over.
		r.put(r.hintKey("stray"), "0", clientv3.WithLease(clientv3.LeaseID(live.Lease)))
		eventually(t, "the stray hint to go", func() bool { return r.hintOf("stray") == nil })
	}
	equal(t, "the revision at which the live hint was made", r.awaitRunnerUp("x").CreateRevision, live.CreateRevision)
}

func TestRunnerUpThatIsPassedAgainAndAgainPausesEverLonger(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL}).contender()
	r.put(r.key("x"), "rival")
	r.acquireLater(t.Context(), "x")
	r.awaitHint("x")
	for _, least := range []time.Duration{0, time.Second, 2 * time.Second} {
		read := r.keysRead()
		r.put(r.key("x"), "rival")
		eventually(t, "it to read, and so to know that it has the hint", func() bool { return r.keysRead() > read })
		<-time.After(time.Second) // A hint that goes sooner was not deleted for being stale.
		passed := time.Now()
		_, err := shared.Client().Txn(t.Context()).Then(clientv3.OpDelete(r.hintKey("x")), clientv3.OpPut(r.key("x"), "rival")).Commit()
		noError(t, err)
		if r.awaitHint("x"); time.Since(passed) < least {
			t.Fatalf("it took the hint again after %v; want at least %v", time.Since(passed), least)
		}
	}
}

// A name that the DoAll does not want is used in the same way at the same time, for comparison.
func TestDoAllBehindAStuckLockLeavesItsOtherNamesMostOfTheirRate(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL}).contender()
	r.put(r.key("stuck"), "rival")
	result := later(func() error { return r.DoAll(within(t, 2*soon), []string{"stuck", "wanted"}, nothing) })
	r.awaitHint("wanted")
	r.awaitWatch()
	var wanted, other atomic.Int32
	var stops []func()
	for name, grants := range map[string]*atomic.Int32{"wanted": &wanted, "other": &other} {
		stops = append(stops, r.contender().keepBusy(byDo(name), func(ctx context.Context, g etcdlock.Grant) error {
			grants.Add(1)
			return holdFor(20*time.Millisecond)(ctx, g)
		}))
	}
	eventually(t, "the hint to be passed", func() bool { return wanted.Load() > 0 })
	claims, read, wantedBefore, otherBefore := len(r.claims()), r.keysRead(), wanted.Load(), other.Load()
	<-time.After(3 * time.Second) // The length of the measurement.
	got, want := wanted.Load()-wantedBefore, other.Load()-otherBefore
	atMost(t, fmt.Sprint("the grants short of the other name's ", want), want-got, want/4+1)
	equal(t, "the DoAll's further requests for a hint", len(r.claims())-claims, 0)
	t.Log("the keys that the DoAll read:", r.keysRead()-read)

	r.deleteRecord("stuck") // It has its turn although the other name is still busy.
	noError(t, result())
	for _, stop := range stops {
		stop()
	}
}
