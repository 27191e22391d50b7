package test

// What is left behind by requests that are cut short, late, or sent twice, now that leases outlive locks.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock"
)

// abandon makes a call whose grant is held back, and cancels it.
func (r *rig) abandon(take way, caught <-chan struct{}) {
	r.t.Helper()
	ctx, cancel := context.WithCancel(r.t.Context())
	defer cancel()
	result := later(func() error { return take(ctx, r.Client, noWork, etcdlock.WithNote("why")) })
	await(r.t, "the grant to be sent", caught)
	cancel()
	if err := result(); !errors.Is(err, context.Canceled) {
		r.t.Fatalf("the call returned %v", err)
	}
}

// awaitRaise waits until a request's guard has reached the bound that the request compares it with.
func (r *rig) awaitRaise() {
	r.t.Helper()
	var guard *pb.Compare
	for _, txn := range r.sentTxns() {
		if put := txn.Success[0].GetRequestPut(); put != nil && !strings.Contains(string(put.Key), "/leases/") {
			guard = txn.Compare[len(txn.Compare)-1]
		}
	}
	eventually(r.t, "the guard of the latest grant to be raised", func() bool {
		return !r.resend(&pb.TxnRequest{Compare: []*pb.Compare{guard}})
	})
}

// failDeletes makes each request that deletes fail with err, until mend is called.
func (r *rig) failDeletes(err error) (mend func()) {
	var mended atomic.Bool
	r.interceptFirst(func(_ context.Context, _ string, message any) error {
		if txn, ok := message.(*pb.TxnRequest); ok && deletes(txn) && !mended.Load() {
			return err
		}
		return nil
	})
	return func() { mended.Store(true) }
}

func deletes(txn *pb.TxnRequest) bool {
	nested := txn.Success[0].GetRequestTxn()
	return txn.Success[0].GetRequestDeleteRange() != nil || nested != nil && deletes(nested)
}

var errReset = status.Error(codes.Unavailable, "the connection was reset")

func TestGuardVoidsALateGrantAndEndsNoLease(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		lease := r.warm()
		caught, deliver := r.steal(false)
		r.block("LeaseGrant") // The one lease has to serve throughout.
		r.abandon(take, caught)
		r.awaitRaise()
		equal(t, "the late grant's success", deliver(), false)
		equal(t, "the keys", len(r.stored()), 0)
		equal(t, "the next grant's lease", r.leaseOf(r.begin(take).Name), lease)
		equal(t, "the revocations", r.sent("LeaseRevoke"), 0)
	})
}

func TestLateGrantThatBeatsTheGuardIsDeleted(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		lease := r.warm()
		caught, deliver := r.steal(false)
		raise := r.block("Raise")
		r.abandon(take, caught)
		equal(t, "the late grant's success", deliver(), true)
		raise()
		r.awaitEmpty()
		equal(t, "the lease's life", r.alive(lease), true)
	})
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

func TestUnansweredGrantIsDeletedWithoutWaitingForTheGuard(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: 100 * time.Millisecond})
	caught, deliver := r.steal(false)
	r.block("Raise")
	r.abandon(ways["DoAll"], caught)
	equal(t, "the late grant's success", deliver(), true)
	r.awaitEmpty()
}

func TestLateCopyAfterADetachedGrantsReleaseLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	for _, beatsGuard := range []bool{false, true} {
		t.Run(fmt.Sprint("before the raise: ", beatsGuard), func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL})
			_, deliver := r.steal(true)
			raise := r.block("Raise")
			lock, err := r.TryAcquire(t.Context(), "x")
			noError(t, err)
			_, err = lock.Detach()
			noError(t, err)
			if !beatsGuard {
				raise()
				r.awaitRaise()
			}
			noError(t, r.rival().Release(t.Context(), lock.Grant())) // The raise has left the grant alone.
			equal(t, "the copy's success", deliver(), beatsGuard)
			raise()
			r.awaitEmpty()
		})
	}
}

func TestUnseenCopyOfAnEarlierGrantLeavesNoOrphanOnADetachedLease(t *testing.T) {
	t.Parallel()
	for _, beatsGuard := range []bool{false, true} {
		t.Run(fmt.Sprint("before the raise: ", beatsGuard), func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL})
			earlier := r.lock("a")
			sent := r.sentTxns()
			grant := sent[slices.IndexFunc(sent, func(txn *pb.TxnRequest) bool { return txn.Success[0].GetRequestPut() != nil })]
			noError(t, earlier.Release(t.Context()))
			lock := r.lock("b")
			if beatsGuard {
				r.resend(grant)
			}
			_, err := lock.Detach()
			noError(t, err)
			r.awaitRaise()
			equal(t, "a copy's success after the raise", r.resend(grant), false)
			eventually(t, "the orphan to go", func() bool { return r.leaseOf("a") == 0 })
			_, err = r.rival().Renew(t.Context(), lock.Grant())
			noError(t, err)
		})
	}
}

func TestLateDeleteNeverHitsALaterGrant(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lease := r.warm()
	caught, _ := r.steal(false)
	r.block("LeaseGrant") // With one holder on one lease, the grants are as alike as they can be.
	raise := r.block("Raise")
	r.abandon(ways["Do"], caught)
	eventually(t, "a delete before the raise", func() bool { return r.sent("Txn", "Nested") > 3 })
	raise()

	noError(t, r.lock("x").Release(t.Context()))
	noError(t, r.Release(t.Context(), r.lock("x").Grant()))
	failed := r.lock("x")
	mend := r.failDeletes(errReset)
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

func TestFailedReleaseGoesOnDeleting(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	locks := r.lockMany(8)
	lock := r.lock("x", etcdlock.WithNote("why"))
	mend := r.failDeletes(errReset)
	isError(t, lock.Release(briefly()), context.DeadlineExceeded, etcdlock.ErrUnavailable)
	mend()
	eventually(t, "its record and note to go", func() bool { return len(r.stored()) == len(locks) })
	for _, other := range locks {
		noError(t, other.Release(t.Context()))
	}
}

func TestRecordThatCannotBeDeletedGoesWithItsLease(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 3 * time.Second})
	lock := r.lock("x")
	r.failDeletes(rpctypes.ErrGRPCPermissionDenied)
	isError(t, lock.Release(t.Context()), rpctypes.ErrPermissionDenied)
	r.awaitFree("x")
}

// A proxy can resend a grant that the Client saw answered. The record that it puts is made here by hand.
func TestSweepDeletesARecordThatNoLockOwns(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{Holder: "a", TTL: longTTL, RenewEvery: 50 * time.Millisecond})
	lease := r.warm()
	r.block("LeaseGrant")
	kept := r.lock("kept", etcdlock.WithNote("why"))
	r.put(r.key("warm-up"), "a", clientv3.WithLease(lease))
	r.awaitFree("warm-up")
	equal(t, "the keys of the lock on the same lease", len(r.stored()), 2)
	noError(t, kept.Release(t.Context()))
}

func TestOldRecordOnItsOwnLeaseIsNeverTakenForAGrant(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{Holder: "a", TTL: longTTL})
	lease := r.warm()
	r.block("LeaseGrant")
	old := r.put(r.key("x"), "a", clientv3.WithLease(lease))
	_, err := r.Inspect(t.Context(), "x")
	noError(t, err)
	_, err = r.TryAcquire(t.Context(), "x")
	equal(t, "the token in the way", refusedBy(t, err).Token, etcdlock.Token(old))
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
