package test

// Which locks go on which leases, and what that means for them.

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// leasesMade counts the leases that etcd has granted.
func (r *rig) leasesMade() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.leases)
}

func TestLocksThatCannotBeDetachedShareFourLeases(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	detachable, leases := r.lockMany(1)[0], map[clientv3.LeaseID]bool{}
	for _, name := range numbered("", 4) {
		for _, take := range []way{byDo(name), byDoAll(name+"a", name+"b"), byDoAny(name+"c", name+"d")} {
			leases[r.leaseOf(r.begin(take).Name)] = true
		}
	}
	equal(t, "the shared leases", len(leases), 4)
	for _, lock := range []*etcdlock.Lock{detachable, r.lock("x"), r.lock("y")} {
		id := r.leaseOf(lock.Grant().Name)
		equal(t, "a Lock's sharing its lease", leases[id], false)
		leases[id] = true
	}
	equal(t, "the leases in the Stats", r.Stats().Leases, 7)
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
			byLease := map[clientv3.LeaseID][]*etcdlock.Lock{}
			for _, name := range numbered("", 12) {
				lock := r.lock(name)
				byLease[r.leaseOf(name)] = append(byLease[r.leaseOf(name)], lock)
			}
			var groups [][]*etcdlock.Lock
			for _, locks := range byLease {
				equal(t, "the locks on a lease", len(locks), 3)
				groups = append(groups, locks)
			}

			r.deleteRecord(groups[0][0].Grant().Name)
			_, err := r.rival().etcd.Revoke(t.Context(), r.leaseOf(groups[1][0].Grant().Name))
			noError(t, err)
			for _, lock := range append(groups[1], groups[0][0]) {
				awaitEnd(t, lock, etcdlock.ErrLost)
			}
			for _, name := range numbered("after ", 8) { // The dead lease fails none of them.
				r.lock(name)
			}
			for _, lock := range append(append(groups[0][1:], groups[2]...), groups[3]...) {
				noError(t, lock.Release(t.Context()))
			}
			equal(t, "the losses", r.Stats().Lost, 4)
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

func TestLostLockThatIsNeverReleasedGivesItsLeaseBack(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock, lease := r.lock("x", etcdlock.WithNote("why")), r.leaseOf("x")
	r.deleteRecord("x")
	awaitEnd(t, lock, etcdlock.ErrLost)
	r.awaitEmpty()
	r.block("LeaseGrant")
	r.lock("y")
	equal(t, "the lease", r.leaseOf("y"), lease)
}

func TestRefusalOfANameThatTheClientHoldsTakesNoFurtherLease(t *testing.T) {
	t.Parallel()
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
	r.block("LeaseGrant")
	r.costs("Txn Txn", func() { noError(t, r.Do(within(t, soon), "x", nothing)) })
	r.lock("x")
	equal(t, "the lease", r.leaseOf("x"), lease)
}

func TestHedgedLeaseGrantMakesOneLease(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	var asked sync.Map
	r.intercept(func(_ context.Context, _ string, message any) error {
		if grant, ok := message.(*pb.LeaseGrantRequest); ok {
			asked.Store(clientv3.LeaseID(grant.ID), true)
		}
		return nil
	})
	r.loseNextReply("LeaseGrant")
	r.lock("x")
	asked.Range(func(id, _ any) bool {
		equal(t, "the lease that was asked for", id.(clientv3.LeaseID), r.leaseOf("x"))
		return true
	})
	equal(t, "the leases that etcd made", r.leasesMade(), 1)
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
	for range 2 { // More often than there are leases.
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
