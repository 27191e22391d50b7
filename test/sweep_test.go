package test

// The sweep deletes what requests that are cut short, late or sent twice leave on a lease, and never a record that is owned.

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
)

// orphan puts a record of the holder "a" on a lease, as a grant that was applied late would, and returns its token.
func (r *rig) orphan(name string, lease clientv3.LeaseID) etcdlock.Token {
	r.t.Helper()
	return etcdlock.Token(r.put(r.key(name), "a", clientv3.WithLease(lease)))
}

func TestLateGrantIsSweptAndEndsNoLease(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
		lease := r.warm()
		caught, deliver := r.steal(false)
		r.abandon(take, caught)
		r.awaitSweep()
		equal(t, "the late grant's success", deliver(), true)
		r.awaitEmpty()
		equal(t, "the next grant's lease", r.leaseOf(r.begin(take).Name), lease)
		equal(t, "the revocations", r.sent("LeaseRevoke"), 0)
	})
}

// A proxy can resend a grant that the Client saw answered.
func TestUnseenCopyOfAGrantIsDeletedByTheNextSweep(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	kept := r.lock("kept", etcdlock.WithNote("why"))
	noError(t, r.lock("x", etcdlock.WithNote("why")).Release(t.Context()))
	mostly(t, func() error {
		equal(t, "the copy's success", r.resend(r.firstSent(puts(r.key("x")))), true)
		lists := r.sent("LeaseTimeToLive")
		eventually(t, "the sweep after the next to begin", func() bool { return r.sent("LeaseTimeToLive") >= lists+2 })
		if keys := r.stored(); len(keys) > 2 { // A hedged list looks like the next sweep's.
			eventually(t, "its record and note to go", func() bool { return len(r.stored()) == 2 })
			return fmt.Errorf("a sweep left %v", keys)
		}
		return nil
	})
	noError(t, kept.Release(t.Context()))
}

func TestLateCopyAfterADetachedGrantsReleaseLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	g := r.detach(r.lock("x"))
	noError(t, r.rival().Release(t.Context(), g))
	for _, txn := range r.sentTxns() { // The grant, and then the move.
		if puts(r.key("x"))(txn) {
			r.resend(txn)
		}
	}
	r.awaitEmpty()
}

func TestSweepWorksInANamespace(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often}).inNamespace()
	kept, outside := r.lock("kept", etcdlock.WithNote("why")), r.outside()
	outside.orphan("x", outside.leaseOf("kept"))
	outside.awaitFree("x")
	r.awaitSweep()
	equal(t, "the keys of the lock on the same lease", len(outside.stored()), 2)
	noError(t, kept.Release(t.Context()))
}

func TestLateDeleteNeverHitsALaterGrant(t *testing.T) {
	t.Parallel()
	// With one holder on one lease, the grants are as alike as they can be.
	r := newRig(t, etcdlock.Config{Holder: "a", TTL: longTTL, RenewEvery: often})
	lease := r.warm()
	r.orphan("x", lease)
	r.put(r.cfg.Prefix+"/notes/x", "late", clientv3.WithLease(lease))
	r.awaitEmpty()
	noError(t, r.lock("x").Release(t.Context()))
	noError(t, r.Release(t.Context(), r.lock("x").Grant()))
	failed := r.lock("x")
	mend := r.fail(anyDelete, errReset)
	isError(t, failed.Release(briefly()), context.DeadlineExceeded, etcdlock.ErrUnavailable)
	mend()

	last := r.lock("x", etcdlock.WithNote("kept"))
	equal(t, "the lease", r.leaseOf("x"), lease)
	for _, txn := range r.sentTxns() {
		if deletes(txn) {
			r.resend(txn)
		}
	}
	record, err := r.Inspect(t.Context(), "x")
	noError(t, err)
	equal(t, "the grant", record.Grant, last.Grant())
	equal(t, "the note", record.Note, "kept")
}

// The key is nobody's when the sweep decides to read it, and a lock's by the time it is read. Close waits for the sweep.
func TestSweepSparesALockThatIsGrantedBeforeItsRead(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	failed := r.lock("x")
	noError(t, r.etcd.Watcher.Close())
	mend := r.fail(anyDelete, rpctypes.ErrGRPCPermissionDenied)
	caught, send := r.holdFirst(reads(r.key("x")))
	isError(t, failed.Release(t.Context()), rpctypes.ErrPermissionDenied)
	await(t, "the sweep's read", caught)
	r.deleteRecord("x")
	lock := r.lock("x")
	mend()

	closing := later(r.Close)
	awaitEnd(t, lock, etcdlock.ErrClosed)
	send()
	noError(t, closing())
	equal(t, "the record's being there until it is released", r.holds("x", lock.Token()), true)
}

func TestSweepSparesAGrantThatIsNotYetAnswered(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	r.warm()
	applied, deliver := r.holdReply(puts(r.key("x")))
	result := r.acquireLater(within(t, soon), "x")
	await(t, "the grant to be applied", applied)
	r.awaitSweep()
	deliver()
	lock, err := result()
	noError(t, err)
	equal(t, "the record's being there", r.holds("x", lock.Token()), true)
}

func TestSweepSparesARivalsRecordThatAStaleListNames(t *testing.T) {
	t.Parallel()
	prefix := newPrefix()
	key := fmt.Sprintf("%s/%02d/x", prefix, etcdlock.Shard("x"))
	r := newRigOn(t, shared, etcdlock.Config{Prefix: prefix, TTL: longTTL, RenewEvery: often}, alsoListing(key))
	theirs := r.rival().lock("x")
	r.warm()
	r.awaitSweep()
	r.firstSent(reads(key))
	noError(t, theirs.Release(t.Context()))
}

// alsoListing adds a key to each list of a lease's keys, as a member that is behind may.
func alsoListing(key string) func(*clientv3.Config) {
	return onReply(func(request, reply any) {
		if list, ok := reply.(*pb.LeaseTimeToLiveResponse); ok && listsKeys(request) {
			list.Keys = append(list.Keys, []byte(key))
		}
	})
}

// The list of keys looks the same before and after.
func TestRecordThatIsDeletedAndPutBackByACopyEndsTheLockAndIsSwept(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	noError(t, r.etcd.Watcher.Close())
	lock := r.lock("x")
	open := r.block("Read")
	r.deleteRecord("x")
	equal(t, "the copy's success", r.resend(r.firstSent(puts(r.key("x")))), true)
	open()
	awaitEnd(t, lock, etcdlock.ErrLost)
	isError(t, lock.Release(t.Context()), etcdlock.ErrLost)
	r.awaitEmpty()
}

func TestFailedReleaseGoesOnDeleting(t *testing.T) {
	t.Parallel()
	for name, spoil := range map[string]func(*rig){
		"the list works":     func(*rig) {},
		"the list is denied": func(r *rig) { r.fail(listsKeys, rpctypes.ErrGRPCPermissionDenied) },
		"the list hangs":     func(r *rig) { r.block("LeaseTimeToLive") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
			spoil(r)
			kept, lock := r.lock("kept"), r.lock("x", etcdlock.WithNote("why"))
			r.awaitRenewals(2)
			mend := r.fail(anyDelete, errReset)
			isError(t, lock.Release(briefly()), context.DeadlineExceeded, etcdlock.ErrUnavailable)
			mend()
			eventually(t, "its record and note to go", func() bool { return len(r.stored()) == 1 })
			noError(t, kept.Release(t.Context()))
		})
	}
}

func TestLeaseThatCannotBeSweptTakesNoNewLockAndEndsAfterItsLast(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 4 * time.Second, RenewEvery: 200 * time.Millisecond})
	kept, old := r.lock("kept"), r.leaseOf("kept")
	r.fail(func(message any) bool {
		return listsKeys(message) && message.(*pb.LeaseTimeToLiveRequest).ID == int64(old)
	}, rpctypes.ErrGRPCPermissionDenied)
	r.orphan("unseen", old)
	eventually(t, "a lock on a new lease", func() bool {
		r.awaitRenewals(1)
		lock, lease := r.lock("x"), r.leaseOf("x")
		noError(t, lock.Release(t.Context()))
		return lease != old
	})
	r.awaitRenewals(2)
	noError(t, kept.Release(t.Context()))
	r.awaitEmpty()
}

func TestCallCancelledAsItsGrantIsAnsweredLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		applied, returned := make(chan struct{}), make(chan struct{})
		defer close(returned)
		r.afterNextWrite(func() { close(applied); <-returned })
		r.abandon(take, applied)
		r.mu.Lock()
		r.after = nil
		r.mu.Unlock()
		r.awaitEmpty()
	})
}

func TestRecordThatCannotBeDeletedGoesWithItsLease(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 3 * time.Second})
	lock := r.lock("x")
	r.fail(anyDelete, rpctypes.ErrGRPCPermissionDenied)
	isError(t, lock.Release(t.Context()), rpctypes.ErrPermissionDenied)
	r.awaitFree("x")
}

func TestSharedDeadlineAndCloseLeaveNoRecords(t *testing.T) {
	ctx, cancel := context.WithCancel(within(t, soon))
	defer cancel()
	var batches atomic.Int32
	r := newRigOn(t, shared, etcdlock.Config{TTL: longTTL}, onReply(func(request, _ any) {
		if txn, ok := request.(*pb.TxnRequest); ok && txn.Success[0].GetRequestTxn() != nil && batches.Add(1) == 3 {
			cancel()
		}
	}))
	r.link.Delay(50 * time.Millisecond)
	together(500, func(i int) error {
		if i%10 == 0 {
			return byHand(fmt.Sprint(i))(ctx, r.Client, noWork)
		}
		return r.Do(ctx, fmt.Sprint(i), nothing)
	})
	isError(t, ctx.Err(), context.Canceled)
	noError(t, errors.Join(r.Close(), r.etcd.Close()))
	equal(t, "the number of records", len(r.stored()), 0)
}
