package test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
)

func TestRecordHasFormatOne(t *testing.T) {
	t.Parallel()
	etcd := shared.Client()
	locks, err := etcdlock.New(etcd, etcdlock.Config{})
	noError(t, err)
	defer locks.Close()
	lock, err := locks.TryAcquire(t.Context(), "account/42")
	noError(t, err)

	resp, err := etcd.Get(t.Context(), "/etcdlock/10/account/42")
	noError(t, err)
	equal(t, "the number of records", len(resp.Kvs), 1)
	host, err := os.Hostname()
	noError(t, err)
	equal(t, "the value", string(resp.Kvs[0].Value), fmt.Sprintf("%s:%d", host, os.Getpid()))
	equal(t, "the mod revision", resp.Kvs[0].ModRevision, int64(lock.Token()))
	lease, err := etcd.TimeToLive(t.Context(), clientv3.LeaseID(resp.Kvs[0].Lease))
	noError(t, err)
	equal(t, "the TTL", lease.GrantedTTL, 10)

	slash := newRig(t, etcdlock.Config{Prefix: "/etcdlock/"})
	_, err = slash.TryAcquire(t.Context(), "account/42")
	isError(t, err, etcdlock.ErrHeld)
	noError(t, lock.Release(t.Context()))
}

func TestRefusalNamesTheHolderEvenToItself(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{Holder: "a"})
	lock := r.lock("x", etcdlock.WithHolder("job 7"))
	equal(t, "the grant", lock.Grant(), etcdlock.Grant{Name: "x", Holder: "job 7", Token: lock.Token()})
	for _, caller := range []*rig{r, r.rival()} {
		_, err := caller.TryAcquire(t.Context(), "x", etcdlock.WithHolder("job 7"))
		isError(t, err, etcdlock.ErrHeld)
		held, _ := errors.AsType[*etcdlock.HeldError](err)
		equal(t, "the refusal", etcdlock.Grant{Name: held.Name, Holder: held.Holder, Token: held.Token}, lock.Grant())
		if held.RetryAfter <= 0 || held.RetryAfter > 10*time.Second {
			t.Fatalf("RetryAfter is %v", held.RetryAfter)
		}
	}
}

func TestGoroutinesAndClientsHaveOneHolderAndGrowingTokens(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	clients := []*rig{r, r.rival()}
	var inside, last, settled atomic.Int64
	errs := together(8, func(i int) error {
		for range 20 {
			err := clients[i%2].Do(within(t, 2*soon), "x", func(ctx context.Context, token etcdlock.Token) error {
				defer inside.Add(-1)
				if n, before := inside.Add(1), last.Swap(int64(token)); n != 1 || before >= int64(token) {
					return fmt.Errorf("%d holders; token %d after %d", n, token, before)
				}
				read := settled.Load()
				_, err := shared.Client().Get(ctx, "anything") // Time for a second holder to get in.
				settled.Store(read + 1)
				return err
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
	noError(t, errors.Join(errs...))
	equal(t, "the settlements", settled.Load(), 160)
}

func TestSimilarNamesAreUnrelated(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	names := []string{"x/42", "x", "x/", "x//", "/x", "X", "x ", "x/../x", "\u00e9", "e\u0301", strings.Repeat("n", 1024)}
	for _, name := range names {
		r.lock(name)
	}
	equal(t, "the number of locks", len(listed(t, r)), len(names))
}

func TestWarmCallsAreOneRoundTripEach(t *testing.T) {
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.rival().lock("taken")
	r.warm()
	noError(t, r.etcd.Watcher.Close()) // On a slow machine a hold is long enough for a watch, whose events cost reads.
	r.costs("Txn Txn", func() { noError(t, r.lock("x").Release(t.Context())) })
	r.costs("Txn Txn", func() { noError(t, r.Do(t.Context(), "x", nothing)) })
	r.costs("Txn", func() { _, err := r.TryAcquire(t.Context(), "taken"); isError(t, err, etcdlock.ErrHeld) })
	r.costs("Txn", func() {
		g := etcdlock.Grant{Name: "y", Holder: "a", Token: etcdlock.Token(r.put(r.key("y"), "a"))}
		noError(t, r.Release(t.Context(), g))
	})
}

func TestAcquireTimeoutAfterTheGrantKeepsTheLock(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{RenewEvery: 100 * time.Millisecond})
	type key struct{}
	ctx, cancel := context.WithCancel(context.WithValue(t.Context(), key{}, "kept"))
	lock, err := r.Acquire(ctx, "x")
	noError(t, err)
	cancel()
	r.awaitEvents(etcdlock.EventRenewed, len(r.reported(etcdlock.EventRenewed))+2)
	noError(t, lock.Err())
	equal(t, "the context's value", fmt.Sprint(lock.Context().Value(key{})), "kept")
}

func TestCancelledAcquireLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: time.Second}) // A grant can land after the first sweep.
	ctx, cancel := context.WithCancel(t.Context())
	returned := make(chan struct{})
	r.afterNextWrite(func() { cancel(); <-returned })
	_, err := r.TryAcquire(ctx, "x")
	close(returned)
	isError(t, err, context.Canceled)
	r.awaitFree("x")

	for i := range 40 { // At every stage of the call.
		if lock, err := r.Acquire(within(t, time.Duration(i)*100*time.Microsecond), fmt.Sprint(i)); err == nil {
			noError(t, lock.Release(t.Context()))
		}
	}
	eventually(t, "every record to go", func() bool { return len(listed(t, r)) == 0 })
}

func TestLostReplyLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.link.LoseReplies()
	ctx, cancel := context.WithCancel(t.Context())
	result := r.acquireLater(ctx, "unheard")
	eventually(t, "the grant to be applied", func() bool { return r.leaseOf("unheard") != 0 })
	cancel()
	if _, err := result(); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	r.link.Heal()
	r.awaitFree("unheard")
}

func TestRetryAfterLostReplyKnowsItsOwnRecord(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.link.LoseReplies()
	result := r.acquireLater(within(t, soon), "x")
	eventually(t, "the grant to be applied", func() bool { return r.leaseOf("x") != 0 })
	first, err := r.rival().Inspect(t.Context(), "x")
	noError(t, err)
	r.link.Heal()
	lock, err := result()
	noError(t, err)
	equal(t, "the grant", lock.Grant(), first.Grant)
}

func TestLateGrantLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: time.Second})
	r.warm()
	r.link.HoldRequests()
	ctx, cancel := context.WithCancel(t.Context())
	result := r.acquireLater(ctx, "x")
	r.link.WaitCaught(3) // The grant and the probes.
	cancel()
	if _, err := result(); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	equal(t, "the lease before the request lands", r.leaseOf("x"), 0)
	r.link.Heal()
	other := r.lock("y")
	r.awaitFree("x")
	r.awaitWatch()
	noError(t, other.Err())
	if r.leaseOf("y") == 0 {
		t.Fatal("removing the late grant took another lock with it")
	}
}

func TestDeadIdleLeaseIsReplaced(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	_, err := shared.Client().Revoke(t.Context(), r.warm())
	noError(t, err)
	r.lock("x")
	equal(t, "the new lease's life", r.alive(r.leaseOf("x")), true)
}

func TestGrantAnsweredAfterItsDeadlineIsNotReturned(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 2 * time.Second})
	r.afterNextWrite(func() { r.dropKeepalives.Store(true); r.awaitFree("x") })
	_, err := r.TryAcquire(t.Context(), "x")
	isError(t, err, etcdlock.ErrUnavailable)
	equal(t, "the locks granted", r.Stats().Granted, 0)
}
