package test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
)

// With longTTL no renewal comes, so only the watch can have told the holder.
func TestRemovedRecordEndsTheLockWithErrLost(t *testing.T) {
	t.Parallel()
	for name, remove := range map[string]func(*rig){
		"deleted at once":     func(r *rig) { r.deleteRecord("x") },
		"deleted later":       func(r *rig) { r.awaitWatch(); r.deleteRecord("x") },
		"its lease revoked":   func(r *rig) { shared.ExpireLease(r.key("x")) },
		"deleted and retaken": func(r *rig) { r.deleteRecord("x"); r.rival().lock("x") },
		"overwritten": func(r *rig) {
			_, err := shared.Client().Put(t.Context(), r.key("x"), "by hand")
			noError(r.t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, etcdlock.Config{TTL: longTTL})
			lock := r.lock("x")
			remove(r)
			awaitEnd(t, lock, etcdlock.ErrLost)
			isError(t, lock.Release(t.Context()), etcdlock.ErrLost)
			isError(t, lock.Release(t.Context()), etcdlock.ErrLost)
			_, err := lock.Detach()
			isError(t, err, etcdlock.ErrLost)
			noError(t, r.Close())
			equal(t, "the number of losses", len(r.reported(etcdlock.EventLost)), 1)
		})
	}
}

func TestReleaseReportsALossThatNobodyHadNoticed(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	noError(t, r.etcd.Watcher.Close())
	for _, caught := range []int{1, 4} { // On a slow link probes follow the release.
		var healing sync.WaitGroup
		answerLate := func() {
			r.link.HoldRequests()
			healing.Go(func() { r.link.WaitCaught(caught); r.link.Heal() })
		}
		var g etcdlock.Grant
		isError(t, r.Do(within(t, soon), "x", func(_ context.Context, token etcdlock.Token) error {
			r.deleteRecord("x")
			g = etcdlock.Grant{Name: "x", Holder: "a", Token: token}
			answerLate()
			return nil
		}), etcdlock.ErrLost)
		healing.Wait()
		answerLate()
		isError(t, r.Release(t.Context(), g), etcdlock.ErrLost)
		healing.Wait()
	}
	r.awaitEvents(etcdlock.EventLost, 4)
}

func TestRepeatedReleaseIsHarmless(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	first := r.lock("x")
	noError(t, errors.Join(together(4, func(int) error { return first.Release(t.Context()) })...))
	awaitEnd(t, first, etcdlock.ErrReleased)
	second := r.lock("x") // Same holder, and same lease.
	noError(t, first.Release(t.Context()))
	isError(t, r.Release(t.Context(), first.Grant()), etcdlock.ErrLost)
	record, err := r.Inspect(t.Context(), "x")
	noError(t, err)
	equal(t, "the grant", record.Grant, second.Grant())
}

func TestReleaseWorksWithACancelledContextAndEndsTheContextFirst(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock := r.lock("x")
	r.link.HoldRequests()
	released := make(chan error)
	go func() { released <- lock.Release(within(t, 0)) }()
	awaitEnd(t, lock, etcdlock.ErrReleased)
	r.link.Heal()
	noError(t, <-released)
	equal(t, "the lease after Release", r.leaseOf("x"), 0)
}

func TestReleaseDoesNotTakeItsLostReplyForALoss(t *testing.T) {
	t.Parallel()
	for name, release := range map[string]func(*rig, *etcdlock.Lock) error{
		"Lock":   func(_ *rig, l *etcdlock.Lock) error { return l.Release(t.Context()) },
		"Client": func(r *rig, l *etcdlock.Lock) error { return r.Release(t.Context(), l.Grant()) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, etcdlock.Config{TTL: longTTL})
			lock := r.lock("x")
			r.link.LoseReplies()
			released := make(chan error)
			go func() { released <- release(r, lock) }()
			r.awaitFree("x")
			next := r.rival().lock("x")
			r.link.Heal()
			noError(t, <-released)
			noError(t, next.Release(t.Context()))
		})
	}
}

func TestFailedReleaseCanBeCalledAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock := r.lock("x")
	r.link.LoseReplies()
	isError(t, lock.Release(briefly()), context.DeadlineExceeded, etcdlock.ErrUnavailable)
	r.awaitFree("x")
	r.link.Heal()
	noError(t, lock.Release(t.Context()))
}

func TestCloseEndsLocksAndCallsButDeletesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock := r.lock("x")
	head, second := r.acquireLater(t.Context(), "x"), r.acquireLater(t.Context(), "x")
	r.awaitEvents(etcdlock.EventRefused, 1)
	noError(t, r.Close())

	isError(t, context.Cause(lock.Context()), etcdlock.ErrClosed)
	for _, waiter := range []func() (*etcdlock.Lock, error){head, second} {
		_, err := waiter()
		isError(t, err, etcdlock.ErrClosed)
	}
	_, err := r.TryAcquire(t.Context(), "y")
	isError(t, err, etcdlock.ErrClosed)
	_, err = r.rival().TryAcquire(t.Context(), "x")
	isError(t, err, etcdlock.ErrHeld)
	noError(t, lock.Release(t.Context()))
	equal(t, "the lease after Release", r.leaseOf("x"), 0)
}

func TestDeadHoldersLockFreesItself(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 3 * time.Second})
	lock := r.lock("x")
	noError(t, r.Close())
	next, err := r.rival().Acquire(within(t, soon), "x")
	noError(t, err)
	if next.Token() <= lock.Token() || time.Now().Before(lock.ValidUntil()) {
		t.Fatalf("token %d after %d, %v before its deadline", next.Token(), lock.Token(), time.Until(lock.ValidUntil()))
	}
}

func TestCmpRefusesAStaleHolder(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	write := func(lock *etcdlock.Lock) bool {
		resp, err := r.etcd.Txn(t.Context()).If(lock.Cmp()).Then(clientv3.OpPut(r.cfg.Prefix+"-data", "v")).Commit()
		noError(t, err)
		return resp.Succeeded
	}
	old := r.lock("x")
	equal(t, "the holder's write", write(old), true)
	shared.ExpireLease(r.key("x"))
	equal(t, "a write while the lock is free", write(old), false)
	next := r.lock("x")
	equal(t, "the old holder's write", write(old), false)
	equal(t, "the new holder's write", write(next), true)
}

func TestReleaseWorksWithTheLocksOwnContext(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	for range 10 {
		lock := r.lock("x")
		noError(t, lock.Release(lock.Context()))
	}
}

func TestClosingTheClientAndThenEtcdLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	applied, _ := r.holdReply(puts(r.key("x")))
	result := r.acquireLater(t.Context(), "x")
	await(t, "the grant to be applied", applied)
	noError(t, errors.Join(r.Close(), r.etcd.Close()))
	_, err := result()
	isError(t, err, etcdlock.ErrClosed)
	equal(t, "the lease after Close", r.leaseOf("x"), 0)
}

func TestClientCmpHoldsOnlyForTheCurrentGrantOfThatName(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	j := r.begin(byDo("x"))
	equal(t, "the holder's token", r.holds("x", j.Token), true)
	equal(t, "an older token", r.holds("x", j.Token-1), false)
	equal(t, "a later token", r.holds("x", j.Token+1), false)
	equal(t, "the token for another name", r.holds("y", j.Token), false)
	noError(t, j.finish())
	for _, token := range []etcdlock.Token{j.Token, 0, -1} {
		equal(t, fmt.Sprint("token ", token, " of a free lock"), r.holds("x", token), false)
	}
}
