package test

// Which call of a Client owns a record, from when, and for how long.

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
)

func TestSecondCallerAwaitsTheRequestOfTheFirstAndIsNotToldThatTheLockIsHeld(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	second := []etcdlock.Option{etcdlock.WithHolder("second"), etcdlock.WithTTL(2 * longTTL)} // It has another lease.
	r.warm()
	noError(t, r.Do(t.Context(), "warm-up", nothing, second...))
	caught, _ := r.steal(false)
	ctx, cancel := context.WithCancel(t.Context())
	first := later(func() error { _, err := r.TryAcquire(ctx, "x"); return err })
	await(t, "the first grant to be sent", caught)

	_, err := r.TryAcquire(briefly(), "x", second...)
	isError(t, err, context.DeadlineExceeded, etcdlock.ErrUnavailable)
	equal(t, "a second request for the key", slices.ContainsFunc(r.sentTxns(), func(txn *pb.TxnRequest) bool {
		return puts(r.key("x"))(txn) && string(opsOf(txn)[0].GetRequestPut().Value) == "second"
	}), false)

	awaiting := later(func() error { _, err := r.TryAcquire(t.Context(), "x", second...); return err })
	cancel()
	isError(t, first(), context.Canceled)
	noError(t, awaiting())
}

func TestWaitIsNoReservation(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.rival().lock("y")
	later(func() error { return r.DoAll(t.Context(), []string{"x", "y"}, nothing) })
	r.awaitEvents(etcdlock.EventRefused, 1)
	r.lock("x")
}

func TestRecordThatASweepHasJudgedIsNeverTakenForAGrant(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{Holder: "a", TTL: longTTL, RenewEvery: often})
	lease := r.warm()
	caught, _ := r.holdFirst(anyDelete)
	old := r.orphan("x", lease)
	await(t, "the sweep's delete", caught)
	r.resetFirst(puts(r.key("x"))) // Only a call with an unanswered attempt adopts anything.
	lock, err := r.TryAcquire(t.Context(), "x")
	noError(t, err)
	equal(t, "the token's being new", lock.Token() > old, true)
	r.resend(r.firstSent(anyDelete))
	noError(t, lock.Release(t.Context()))
}

// Each record is put after the newest revision that the Client has seen, as one by an attempt of the call itself would be.
func TestCallAdoptsOnlyTheRecordThatItWouldHavePut(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		holder, note, wantNote string
		otherLease, adopted    bool
	}{
		"the same":              {holder: "a", adopted: true},
		"another holder":        {holder: "b"},
		"another note":          {holder: "a", note: "theirs", wantNote: "mine"},
		"a note too many":       {holder: "a", note: "theirs"},
		"a note too few":        {holder: "a", wantNote: "mine"},
		"another of its leases": {holder: "a", otherLease: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{Holder: "a", TTL: longTTL})
			noError(t, r.etcd.Watcher.Close())
			own := r.warm()
			on := clientv3.WithLease(own)
			if c.otherLease {
				r.lock("other", etcdlock.WithTTL(2*longTTL))
				on = clientv3.WithLease(r.leaseOf("other"))
			}
			late := []clientv3.Op{clientv3.OpPut(r.key("x"), c.holder, on)}
			if c.note != "" {
				late = append(late, clientv3.OpPut(r.cfg.Prefix+"/notes/x", time.Now().Format(time.RFC3339)+" "+c.note, on))
			}
			var opts []etcdlock.Option
			if c.wantNote != "" {
				opts = append(opts, etcdlock.WithNote(c.wantNote))
			}
			var found atomic.Int64
			r.resetFirst(puts(r.key("x"))) // The records that the next attempt finds could be this attempt's.
			r.beforeFirst(puts(r.key("x")), func(any) {
				resp, err := shared.Client().Txn(t.Context()).Then(late...).Commit()
				noError(t, err)
				found.Store(resp.Header.Revision)
			})

			lock, err := r.TryAcquire(t.Context(), "x", opts...)
			noError(t, err)
			equal(t, "its being adopted", int64(lock.Token()) == found.Load(), c.adopted)
			equal(t, "the lease", r.leaseOf("x"), own)
			record, err := r.Inspect(t.Context(), "x")
			noError(t, err)
			equal(t, "the grant", record.Grant, lock.Grant())
			equal(t, "the note", record.Note, c.wantNote)
		})
	}
}

// Others may have seen that record, and its token, before the call began.
func TestCallWhoseAttemptsWereAllAnsweredAdoptsNoRecordOfAnEarlierCall(t *testing.T) {
	t.Parallel()
	mostly(t, func() error { // A pause makes the Client send a second attempt.
		r := newRig(t, etcdlock.Config{Holder: "a", TTL: longTTL})
		old := r.orphan("x", r.warm())
		if token := r.lock("x").Token(); token <= old {
			return fmt.Errorf("the token is %d, and the earlier record had %d", token, old)
		}
		return nil
	})
}

func TestDoAllAdoptsNoSetOfWhichOnlyPartIsThere(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{Holder: "a", TTL: longTTL})
	r.orphan("x", r.warm())
	r.resetFirst(puts(r.key("x")))
	j := r.begin(byDoAll("x", "y"))
	equal(t, "both records' being there", r.holds("x", j.Token) && r.holds("y", j.Token), true)
}

func TestReadFromBeforeAGrantDoesNotEndItsLock(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	read, deliver := r.holdReply(reads(r.key("x")))
	early := later(func() error { // It has no lease of that TTL, and so reads first.
		_, err := r.TryAcquire(t.Context(), "x", etcdlock.WithTTL(2*longTTL))
		return err
	})
	await(t, "a read that finds no record", read)
	lock := r.lock("x")
	deliver()
	equal(t, "the refusal", refusedBy(t, early()), lock.Grant())
	noError(t, lock.Release(t.Context()))
}

func TestDoAllThatHasLostANameGivesUpThatNameAndKeepsTheOthers(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	var working []*job
	for _, name := range numbered("kept ", 4) {
		j := r.begin(byDoAll(name, "x"), etcdlock.WithNote("why"))
		r.deleteRecord("x")
		await(t, "the work's context to end", j.ctx.Done())
		working = append(working, j)
	}
	last := r.begin(byDo("x"), etcdlock.WithMaxWait(0), etcdlock.WithNote("last"))
	r.awaitSweep()
	for _, j := range working {
		_, err := r.TryAcquire(t.Context(), j.Name)
		equal(t, "the token in the way", refusedBy(t, err).Token, j.Token)
		isError(t, j.finish(), etcdlock.ErrLost)
		r.awaitFree(j.Name)
	}
	r.awaitSweep()
	record, err := r.Inspect(t.Context(), "x")
	noError(t, err)
	equal(t, "the note of the name's new lock", record.Note, "last")
	noError(t, last.finish())
}

// The lease outlives its deadline, as after an election, and the work may still be running.
func TestRecordOfALockPastItsDeadlineStaysUntilItIsReleased(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 3 * time.Second, RenewEvery: often})
	lock, lease := r.lock("x"), r.leaseOf("x")
	_, err := r.rival().etcd.KeepAlive(t.Context(), lease)
	noError(t, err)
	r.dropKeepalives.Store(true)
	awaitEnd(t, lock, etcdlock.ErrLost)
	r.dropKeepalives.Store(false)

	_, err = r.TryAcquire(t.Context(), "x")
	equal(t, "the refusal", refusedBy(t, err), lock.Grant())
	r.lock("y")
	keepalives := r.keptAlive(lease)
	r.awaitSweep()
	equal(t, "the keepalives for the old lease", r.keptAlive(lease), keepalives)
	equal(t, "the record's being there", r.holds("x", lock.Token()), true)
	isError(t, lock.Release(t.Context()), etcdlock.ErrLost)
	r.awaitFree("x")
}
