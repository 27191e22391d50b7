package test

// Detach makes a new grant, on a lease of its own, which any process can renew and release.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
)

func (r *rig) detach(lock *etcdlock.Lock) etcdlock.Grant {
	r.t.Helper()
	_, err := lock.Detach()
	noError(r.t, err)
	return lock.Grant()
}

// vacate detaches a lock and releases it, and returns the lease that it had.
func (r *rig) vacate(name string) clientv3.LeaseID {
	r.t.Helper()
	g, lease := r.detach(r.lock(name)), r.leaseOf(name)
	noError(r.t, r.Release(r.t.Context(), g))
	return lease
}

// awaitAge waits until a lease has gone unrenewed for over 2 s, and returns the seconds that it has left.
func (r *rig) awaitAge(id clientv3.LeaseID) (left int64) {
	r.t.Helper()
	eventually(r.t, "the lease to age", func() bool {
		state := r.leaseState(id)
		left = state.TTL
		return left <= state.GrantedTTL-3
	})
	return left
}

func TestDetachIsANewGrantThatFencesOffTheOld(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	kept, lock := r.lock("kept"), r.lock("x", etcdlock.WithNote("why"), etcdlock.WithHolder("job 7"))
	old, other := lock.Grant(), r.rival()
	before, err := r.Inspect(t.Context(), "x")
	noError(t, err)
	g := r.detach(lock)
	awaitEnd(t, lock, etcdlock.ErrDetached)
	noError(t, lock.Release(t.Context()))
	_, err = lock.Detach()
	isError(t, err, etcdlock.ErrDetached)
	r.awaitSweep()

	equal(t, "the token's having grown", g.Token > old.Token && g.Token == lock.Token(), true)
	equal(t, "the old token's hold", r.holds("x", old.Token), false)
	resp, err := r.etcd.Txn(t.Context()).If(lock.Cmp()).Then(clientv3.OpGet("anything")).Commit()
	noError(t, err)
	equal(t, "the Lock's Cmp", resp.Succeeded, true)
	after, err := other.Inspect(t.Context(), "x")
	noError(t, err)
	equal(t, "the grant", after.Grant, etcdlock.Grant{Name: "x", Holder: "job 7", Token: g.Token})
	equal(t, "the note, and since when", fmt.Sprint(after.Note, after.Since), fmt.Sprint("why", before.Since))
	equal(t, "the keys on its lease", len(r.leaseState(r.leaseOf("x")).Keys), 2)
	equal(t, "the keepalives for that lease", r.keptAlive(r.leaseOf("x")), 0)

	_, err = other.Renew(t.Context(), old)
	for _, err := range []error{err, other.Release(t.Context(), old)} {
		isError(t, err, etcdlock.ErrLost)
		mentions(t, err, "Grant after Detach")
	}
	noError(t, errors.Join(other.Release(t.Context(), g), kept.Release(t.Context())))
	equal(t, "the keys", len(r.stored()), 0)
}

func TestDetachedGrantHasAWholeTTLHoweverOldTheLeasesAre(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.rival().lock("taken")
	vacated := r.vacate("earlier")
	_, err := r.TryAcquire(t.Context(), "taken")
	isError(t, err, etcdlock.ErrHeld)
	r.awaitAge(vacated)

	for _, c := range []struct {
		name   string
		ttl    time.Duration
		reuses bool
	}{{"with another TTL", time.Hour, false}, {"on the vacated lease", longTTL, true}, {"on a new lease", longTTL, false}} {
		lock, called := r.lock(c.name, etcdlock.WithTTL(c.ttl)), time.Now()
		validUntil, err := lock.Detach()
		noError(t, err)
		state := r.leaseState(r.leaseOf(c.name))
		if validUntil.Before(called.Add(c.ttl/10*9)) || time.Until(validUntil) > c.ttl/10*9 ||
			time.Duration(state.TTL+1)*time.Second < c.ttl-time.Since(called) {
			t.Fatalf("%s, it is valid for %v, and etcd keeps it for %d s", c.name, validUntil.Sub(called), state.TTL)
		}
		equal(t, "its ValidUntil", lock.ValidUntil(), validUntil)
		equal(t, c.name+", its reusing a lease", state.ID == vacated, c.reuses)
	}
}

func TestDetachedGrantIsRenewedAndReleasedElsewhereOnlyOnAFullMatch(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{Holder: "a", TTL: longTTL})
	lock := r.lock("x")
	detachedUntil, err := lock.Detach()
	noError(t, err)
	lease := r.leaseOf("x")

	text, err := json.Marshal(lock.Grant())
	noError(t, err)
	equal(t, "the JSON", string(text), fmt.Sprintf(`{"name":"x","holder":"a","token":%d}`, lock.Token()))
	var g etcdlock.Grant
	noError(t, json.Unmarshal(text, &g))

	other := r.rival()
	for _, wrong := range []etcdlock.Grant{
		{Name: "x", Holder: "b", Token: g.Token}, {Name: "x", Holder: "a", Token: g.Token + 1},
	} {
		_, err := other.Renew(t.Context(), wrong)
		isError(t, err, etcdlock.ErrLost)
		isError(t, other.Release(t.Context(), wrong), etcdlock.ErrLost)
	}
	equal(t, "the keepalives for wrong grants", other.sent("keepalive"), 0)

	validUntil, err := other.Renew(t.Context(), g)
	noError(t, err)
	if !validUntil.After(detachedUntil) || time.Until(validUntil) > longTTL*9/10 {
		t.Fatalf("renewed until %v, from %v; want nine tenths of the lease's own TTL", validUntil, detachedUntil)
	}
	noError(t, other.Release(t.Context(), g))
	equal(t, "the lease's life after Client.Release", r.alive(lease), true)
	_, err = other.Renew(t.Context(), g)
	isError(t, err, etcdlock.ErrLost)
}

func TestLockIsNotLostByAReadWhileItMoves(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	lock := r.lock("x")
	moved, deliver := r.holdReply(puts(r.key("x")))
	detached := later(func() error { _, err := lock.Detach(); return err })
	await(t, "the move to be applied", moved)
	r.awaitSweep()
	noError(t, lock.Err())
	deliver()
	noError(t, detached())
	equal(t, "the new token's hold", r.holds("x", lock.Token()), true)
}

func TestDetachKnowsTheMoveOfItsOwnUnansweredAttempt(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock := r.lock("x")
	r.loseNextReply("Txn")
	equal(t, "the new token's hold", r.holds("x", r.detach(lock).Token), true)
}

func TestReleaseOfAReplacedTokenIsALossEvenAfterAnUnansweredAttempt(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock, other := r.lock("x"), r.rival()
	old := lock.Grant()
	other.warm()
	g := r.detach(lock)
	other.loseNextReply("Txn")
	isError(t, other.Release(within(t, soon), old), etcdlock.ErrLost)
	equal(t, "the new token's hold", r.holds("x", g.Token), true)
}

func TestDetachThatEtcdRefusesLeavesTheLockHeld(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock, removed := r.lock("x"), r.lock("y")
	g := lock.Grant()
	for _, refused := range []matcher{grantsALease, puts(r.key("x"))} {
		mend := r.fail(refused, rpctypes.ErrGRPCPermissionDenied)
		_, err := lock.Detach()
		isError(t, err, rpctypes.ErrPermissionDenied)
		mend()
		noError(t, lock.Err())
		equal(t, "its grant", lock.Grant() == g && r.holds("x", g.Token), true)
	}
	r.detach(lock)

	r.fail(puts(r.key("y")), rpctypes.ErrGRPCPermissionDenied)
	_, err := removed.Detach()
	isError(t, err, rpctypes.ErrPermissionDenied)
	r.deleteRecord("y")
	awaitEnd(t, removed, etcdlock.ErrLost)
}

// etcd can apply a write and still say that it has no space, which is an unknown outcome that takes no time to arise.
func TestDetachWithAnUnknownOutcomeEndsTheLockAndLeavesNoRecord(t *testing.T) {
	t.Parallel()
	for _, applied := range []string{"at once", "between the sweep's read and its delete", "after the sweep"} {
		t.Run(applied, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL})
			lock := r.lock("x", etcdlock.WithNote("why"))
			var move atomic.Pointer[pb.TxnRequest]
			r.fail(puts(r.key("x")), rpctypes.ErrGRPCNoSpace)
			r.beforeFirst(puts(r.key("x")), func(message any) {
				if move.Store(message.(*pb.TxnRequest)); applied == "at once" {
					r.resend(move.Load())
				}
			})
			if applied == "between the sweep's read and its delete" {
				r.beforeFirst(anyDelete, func(any) { r.resend(move.Load()) })
			}
			_, err := lock.Detach()
			isError(t, err, etcdlock.ErrLost)
			isError(t, lock.Err(), etcdlock.ErrLost)
			r.awaitEmpty()
			equal(t, "a late move's success", r.resend(move.Load()), false)

			r.detach(r.lock("y"))
			equal(t, "its lease's being used again", int64(r.leaseOf("y")) == opsOf(move.Load())[0].GetRequestPut().Lease, false)
		})
	}
}

func TestDetachThatIsNeverAnsweredEndsTheLockAndLeavesNoRecord(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock := r.lock("x")
	r.holdReply(puts(r.key("x")))
	_, err := lock.Detach()
	isError(t, err, etcdlock.ErrLost)
	isError(t, lock.Release(t.Context()), etcdlock.ErrLost)
	r.awaitEmpty()
}

func TestDetachOfALockThatWasLostUnnoticedLeavesItsSuccessorAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	noError(t, r.etcd.Watcher.Close())
	free, retaken := r.lock("free"), r.lock("retaken")
	r.deleteRecord("free")
	r.deleteRecord("retaken")
	successor := r.rival().lock("retaken")
	for _, lock := range []*etcdlock.Lock{free, retaken} {
		_, err := lock.Detach()
		isError(t, err, etcdlock.ErrLost)
		isError(t, lock.Err(), etcdlock.ErrLost)
	}
	noError(t, successor.Release(t.Context()))
	equal(t, "the keys", len(r.stored()), 0)
}

func TestReleaseDuringDetachLeavesNoRecord(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock := r.lock("x")
	moved, deliver := r.holdReply(puts(r.key("x")))
	detached := later(func() error { _, err := lock.Detach(); return err })
	await(t, "the move to be applied", moved)
	released := later(func() error { return lock.Release(t.Context()) })
	awaitEnd(t, lock, etcdlock.ErrReleased)
	deliver()
	isError(t, detached(), etcdlock.ErrReleased)
	noError(t, released())
	r.awaitEmpty()
}

// The sweep frees the name at once, so a later Release cannot say that the record was still there to be released.
func TestReleaseAfterCloseCutADetachShortSaysThatTheLockWasLost(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock := r.lock("x")
	moved, _ := r.holdReply(puts(r.key("x")))
	detached := later(func() error { _, err := lock.Detach(); return err })
	await(t, "the move to be applied", moved)
	noError(t, r.Close())
	isError(t, detached(), etcdlock.ErrClosed)
	r.awaitEmpty()
	isError(t, lock.Release(t.Context()), etcdlock.ErrLost)
}

func TestDetachedGrantsThatAreReleasedInTurnUseOneLease(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	abandoned := r.detach(r.lock("abandoned"))
	lease := r.vacate("x")
	for _, name := range append(numbered("", 10), "x", "x") {
		equal(t, "the lease", r.vacate(name), lease)
	}
	equal(t, "the leases made", r.leasesMade(), 3)
	equal(t, "the keepalives for the abandoned grant", r.keptAlive(r.leaseOf(abandoned.Name)), 0)
}

func TestLocksThatAreDetachedTogetherHaveALeaseEach(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	for range 3 { // The later rounds race for the leases of the first.
		locks, leases := r.lockMany(8), map[clientv3.LeaseID]bool{}
		noError(t, errors.Join(together(len(locks), func(i int) error { _, err := locks[i].Detach(); return err })...))
		for _, lock := range locks {
			leases[r.leaseOf(lock.Grant().Name)] = true
			noError(t, r.Release(t.Context(), lock.Grant()))
		}
		equal(t, "the leases", len(leases), len(locks))
	}
}

func TestDetachTakesANewLeaseIfTheVacatedOneChangesBeforeTheMove(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*rig, clientv3.LeaseID){
		"the earlier key is back": func(r *rig, id clientv3.LeaseID) { r.orphan("earlier", id) },
		"it has ended": func(r *rig, id clientv3.LeaseID) {
			_, err := shared.Client().Revoke(t.Context(), id)
			noError(r.t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL})
			vacated, lock := r.vacate("earlier"), r.lock("x")
			r.beforeFirst(puts(r.key("x")), func(any) { change(r, vacated) })
			equal(t, "the new token's hold", r.holds("x", r.detach(lock).Token), true)
			equal(t, "its being on the vacated lease", r.leaseOf("x") == vacated, false)
		})
	}
}

func TestLeaseThatIsUsedAgainLosesTheEarlierNote(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.detach(r.lock("earlier", etcdlock.WithNote("why")))
	lease := r.leaseOf("earlier")
	r.deleteRecord("earlier")
	r.detach(r.lock("x"))
	equal(t, "the lease", r.leaseOf("x"), lease)
	equal(t, "the keys", fmt.Sprint(r.stored()), fmt.Sprint([]string{r.key("x")}))
}

func TestRenewExtendsNoLeaseThatCarriesAnotherLock(t *testing.T) {
	t.Parallel()
	for name, leave := range map[string]func(*rig){
		"of a process that died": func(r *rig) { r.lock("x"); r.lock("y") },
		"of minimum holds": func(r *rig) {
			noError(r.t, r.DoAll(t.Context(), []string{"x", "y"}, nothing, etcdlock.WithMinHold(longTTL)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL})
			leave(r)
			noError(t, r.Close())
			other, lease := r.rival(), r.leaseOf("x")
			record, err := other.Inspect(t.Context(), "x")
			noError(t, err)
			left, ttl := time.Duration(r.awaitAge(lease))*time.Second, time.Duration(r.leaseState(lease).GrantedTTL)*time.Second
			validUntil, err := other.Renew(t.Context(), record.Grant)
			noError(t, err)
			equal(t, "the keepalives", other.sent("keepalive"), 0)
			if got := time.Until(validUntil); got > left-ttl/10 || got < left-ttl/10-soon {
				t.Fatalf("it is valid for %v, with %v left of a TTL of %v", got, left, ttl)
			}
		})
	}
}

func TestLocksOfADeadProcessGoThoughOneOfThemIsRenewedElsewhere(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 4 * time.Second})
	locks, other := r.lockMany(100), r.rival()
	detached, lease := r.detach(locks[0]), r.leaseOf(locks[1].Grant().Name)
	noError(t, r.Close())
	eventually(t, "the others to go", func() bool {
		_, err := other.Renew(t.Context(), detached)
		noError(t, err)
		_, err = other.Renew(t.Context(), locks[1].Grant())
		if errors.Is(err, etcdlock.ErrLost) { // If the lease ended during this call, it may have been sent a keepalive in vain.
			return true
		}
		equal(t, "the keepalives of the dead process's lease", other.keptAlive(lease), 0)
		if err != nil {
			isError(t, err, etcdlock.ErrUnavailable)
			mentions(t, err, "carries other locks")
		}
		<-time.After(often) // The pace of the renewals.
		return false
	})
	equal(t, "the records left", len(r.stored()), 1)
	equal(t, "the detached grant's hold", r.holds(detached.Name, detached.Token), true)
}

func TestRenewIsALossIfTheSharedLeaseEndsAfterItsKeysWereListed(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	grant, lease := r.lockMany(2)[0].Grant(), r.leaseOf("many/0")
	revoke := sync.OnceFunc(func() {
		_, err := shared.Client().Revoke(t.Context(), lease)
		noError(t, err)
	})
	other := newRigOn(t, shared, r.cfg, onReply(func(request, _ any) {
		if listsKeys(request) {
			revoke()
		}
	}))
	_, err := other.Renew(t.Context(), grant)
	isError(t, err, etcdlock.ErrLost)
}

func TestRenewCountsOnlyRecordsThatAReadFindsOnTheLease(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	g, lease := r.detach(r.lock("x", etcdlock.WithNote("why"))), r.leaseOf("x")
	r.put(fmt.Sprintf("%s/leases/%016x", r.cfg.Prefix, lease), "", clientv3.WithLease(lease)) // An earlier release wrote these.
	r.put(r.cfg.Prefix+"/notes/earlier", "", clientv3.WithLease(lease))
	r.lock("elsewhere")
	other := newRigOn(t, shared, r.cfg, alsoListing(r.key("elsewhere")))
	called := time.Now()
	validUntil, err := other.Renew(t.Context(), g)
	noError(t, err)
	equal(t, "its having been extended", other.keptAlive(lease) > 0 && !validUntil.Before(called.Add(longTTL/10*9)), true)
}

func TestTimeLeftByAFormerLeaderDoesNotCount(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	locks := r.lockMany(2)
	other := newRigOn(t, shared, r.cfg, onReply(func(request, reply any) {
		if listsKeys(request) {
			headerOf(reply).RaftTerm--
		}
	}))
	_, err := other.Renew(briefly(), locks[0].Grant())
	isError(t, err, context.DeadlineExceeded, etcdlock.ErrUnavailable)
}
