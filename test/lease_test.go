package test

// Which locks go on which leases, and what that means for them.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// leasesGranted returns the leases that etcd has granted.
func (r *rig) leasesGranted() []clientv3.LeaseID {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.leases)
}

// leasesMade counts the leases that the Client has asked for. A hedged request counts once, since it has the same ID.
func (r *rig) leasesMade() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.askedFor)
}

func TestLocksOfEveryKindShareOneLease(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.lockMany(10)
	lease := r.leaseOf(r.lock("x", etcdlock.WithTTL(longTTL)).Grant().Name)
	for _, take := range []way{byHand("a"), byDo("b"), byDoAll("c", "d"), byDoAny("e", "f")} {
		equal(t, "the lease", r.leaseOf(r.begin(take, etcdlock.WithNote("why"), etcdlock.WithMinHold(1)).Name), lease)
	}
	equal(t, "the keys on it", len(r.leaseState(lease).Keys), len(r.stored()))
	equal(t, "the leases made", r.leasesMade(), 1)
	equal(t, "the leases in the Stats", r.Stats().Leases, 1)
}

// Each lease that ends stalls etcd, and with auth each key on a lease slows every put on it.
func TestBurstOfLocksUnderARoleTakesALeaseForEach250Keys(t *testing.T) {
	cluster, login := withAuth(t, "/app/")
	r := newRigOn(t, cluster, etcdlock.Config{Prefix: "/app", TTL: longTTL}, login)
	noError(t, r.etcd.Watcher.Close())
	locks := make([]*etcdlock.Lock, 550)
	noError(t, errors.Join(together(len(locks), func(i int) (err error) {
		locks[i], err = r.Acquire(within(t, 2*soon), fmt.Sprint(i), etcdlock.WithNote("why"))
		return err
	})...))
	var keys []int
	for id := range r.askedFor {
		state, err := r.etcd.TimeToLive(t.Context(), id, clientv3.WithAttachedKeys())
		noError(t, err)
		keys = append(keys, len(state.Keys))
	}
	equal(t, "the keys on each lease", fmt.Sprint(slices.Sorted(slices.Values(keys))), "[100 250 250 250 250]")

	noError(t, errors.Join(together(len(locks), func(i int) error { return locks[i].Release(t.Context()) })...))
	r.lockMany(10)
	noError(t, r.Close())
	equal(t, "the leases made", r.leasesMade(), 5)
	equal(t, "the revocations", r.sent("LeaseRevoke"), 0)
}

func TestRefusedCallerMakesNoLease(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.rival().begin(byDoAll("x", "y"))
	_, err := r.TryAcquire(t.Context(), "x")
	isError(t, err, etcdlock.ErrHeld)
	for _, take := range ways {
		isError(t, take(t.Context(), r.Client, noWork, etcdlock.WithMaxWait(0)), etcdlock.ErrHeld)
	}
	equal(t, "the leases and writes", r.sent("LeaseGrant", "Txn", "Nested"), 0)
}

func TestOneHolderOnSharedLeasesExcludesItself(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.lockMany(4)
	for round := range 10 {
		name, locks := fmt.Sprint(round), make([]*etcdlock.Lock, 12)
		errs := together(len(locks), func(i int) (err error) {
			locks[i], err = r.TryAcquire(t.Context(), name)
			return err
		})
		record, err := r.Inspect(t.Context(), name)
		noError(t, err)
		granted := 0
		for i, err := range errs {
			if err != nil {
				equal(t, "the refusal", refusedBy(t, err), record.Grant)
				continue
			}
			granted++
			equal(t, "the grant", locks[i].Grant(), record.Grant)
		}
		equal(t, "the number of grants", granted, 1)
	}
}

func TestRemovalOnASharedLeaseEndsOnlyTheLocksThatItTouches(t *testing.T) {
	t.Parallel()
	for finder, renewEvery := range map[string]time.Duration{"watch": 0, "renewal": 100 * time.Millisecond} {
		t.Run("found by a "+finder, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: renewEvery})
			if finder == "renewal" {
				noError(t, r.etcd.Watcher.Close())
			}
			removed, kept := r.lock("removed"), r.lock("kept")
			other := etcdlock.WithTTL(2 * longTTL)
			revoked := []*etcdlock.Lock{r.lock("a", other), r.lock("b", other)}

			r.deleteRecord("removed")
			_, err := shared.Client().Revoke(t.Context(), r.leaseOf("a"))
			noError(t, err)
			for _, lock := range append(revoked, removed) {
				awaitEnd(t, lock, etcdlock.ErrLost)
			}
			r.lock("a", other) // The dead lease fails no later call.
			noError(t, kept.Release(t.Context()))
			equal(t, "the losses", r.Stats().Lost, 3)
		})
	}
}

func TestLeasePastItsDeadlineLosesAllItsLocksAndIsNotRenewedAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 3 * time.Second})
	locks := r.lockMany(12)
	r.dropKeepalives.Store(true)
	for _, lock := range locks {
		awaitEnd(t, lock, etcdlock.ErrLost)
	}
	r.dropKeepalives.Store(false)
	r.awaitEmpty()
	noError(t, r.Do(t.Context(), "x", nothing))
}

func TestLostLockThatIsNeverReleasedLeavesNoNote(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	lock, lease := r.lock("x", etcdlock.WithNote("why")), r.leaseOf("x")
	r.deleteRecord("x")
	awaitEnd(t, lock, etcdlock.ErrLost)
	r.awaitEmpty()
	r.lock("x")
	equal(t, "the lease", r.leaseOf("x"), lease)
}

func TestRefusalOfANameThatTheClientHoldsCostsOneRead(t *testing.T) {
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.begin(byDo("x"))
	r.costs("Read", func() { isError(t, r.Do(t.Context(), "x", nothing, etcdlock.WithMaxWait(0)), etcdlock.ErrHeld) })
}

func TestRareCallerIsOneRoundTripAndEndsNoLease(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 3 * time.Second})
	lease := r.warm()
	idle := r.sent("keepalive")
	eventually(t, "over a TTL of renewals", func() bool { return r.sent("keepalive") >= idle+5 })
	mostly(t, func() error { // The renewals go on meanwhile, but read no record.
		before := len(r.sentTxns())
		noError(t, r.Do(within(t, soon), "x", nothing))
		own := slices.DeleteFunc(r.sentTxns()[before:], func(txn *pb.TxnRequest) bool { return !strings.Contains(txn.String(), r.key("x")) })
		if len(own) != 2 {
			return fmt.Errorf("the requests are %v; want a grant and a release", own)
		}
		return nil
	})
	r.lock("x")
	equal(t, "the lease", r.leaseOf("x"), lease)
}

// Counted from the first attempt, the lease would be over as soon as it was made, and etcd would have to end it for nothing.
func TestLeaseThatIsMadeOnlyAfterATTLOfFailuresIsUsed(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 2 * time.Second})
	began := time.Now()
	r.fail(func(message any) bool {
		_, grant := message.(*pb.LeaseGrantRequest)
		return grant && time.Since(began) < 2*time.Second
	}, rpctypes.ErrGRPCNoLeader)
	r.lock("x")
	equal(t, "the leases made", r.leasesMade(), 1)
}

func TestHedgedLeaseGrantMakesOneLease(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.loseNextReply("LeaseGrant")
	r.lock("x")
	equal(t, "the request's having been hedged", r.sent("LeaseGrant") > 1, true)
	equal(t, "the leases asked for", r.leasesMade(), 1)
}

func TestSharedLeasesOutlastBeingOutOfSpace(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithConfig(func(cfg *embed.Config) { cfg.QuotaBackendBytes = 1 << 20 }))
	r := newRigOn(t, cluster, etcdlock.Config{RenewEvery: 200 * time.Millisecond}, nil)
	var jobs []*job
	for _, name := range numbered("held ", 6) {
		jobs = append(jobs, r.begin(byDoAll(name, name+" too"), etcdlock.WithNote("why")))
	}
	eventually(t, "the quota to fill", func() bool {
		_, err := cluster.Client().Put(t.Context(), "filler", strings.Repeat("x", 200<<10))
		return errors.Is(err, rpctypes.ErrNoSpace)
	})
	for range 2 {
		for _, take := range ways {
			isError(t, take(within(t, soon), r.Client, noWork), rpctypes.ErrNoSpace)
		}
	}
	r.awaitEvents(etcdlock.EventRenewed, len(r.reported(etcdlock.EventRenewed))+4*len(jobs))
	for _, j := range jobs {
		noError(t, j.finish())
	}
	r.awaitEmpty()
}

func TestExpireLeaseEndsOnlyTheDoThatItNames(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	names, began, finish := numbered("n", 8), make(chan context.Context), make(chan struct{})
	var works []context.Context
	var results []func() error
	for _, name := range names {
		results = append(results, later(func() error {
			return r.Do(t.Context(), name, func(ctx context.Context, _ etcdlock.Token) error { began <- ctx; <-finish; return nil })
		}))
		works = append(works, <-began)
	}
	r.cluster.ExpireLease(r.key(names[0]))
	await(t, "the first work's context to end", works[0].Done())
	close(finish)
	isError(t, results[0](), etcdlock.ErrLost)
	for _, result := range results[1:] {
		noError(t, result())
	}
}
