package test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// lateWatcher does something just before it opens a watch.
type lateWatcher struct {
	clientv3.Watcher
	before func()
}

func (w lateWatcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	w.before()
	return w.Watcher.Watch(ctx, key, opts...)
}

func TestWaiterWakesWhenTheReleaseFallsBetweenRefusalAndWatch(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	first := r.rival().lock("x")
	release := sync.OnceValue(func() error { return first.Release(t.Context()) })
	r.etcd.Watcher = lateWatcher{r.etcd.Watcher, func() { _ = release() }}
	_, err := r.Acquire(within(t, soon), "x")
	noError(t, errors.Join(err, release()))
}

func TestWaiterWithoutAWatchStillGetsTheLock(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	noError(t, r.etcd.Watcher.Close())
	first := r.rival().lock("x")
	result := r.acquireLater(within(t, soon), "x")
	r.awaitEvents(etcdlock.EventRefused, 1)
	noError(t, first.Release(t.Context()))
	_, err := result()
	noError(t, err)
}

func TestWaiterWhoseLeaseDiesIsGrantedALiveOne(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	first := r.rival().lock("x")
	result := r.acquireLater(within(t, soon), "x")
	_, err := shared.Client().Revoke(t.Context(), clientv3.LeaseID(r.awaitRunnerUp("x").Lease))
	noError(t, err)
	equal(t, "the records while one waits", len(listed(t, r)), 1)
	noError(t, first.Release(t.Context()))
	_, err = result()
	noError(t, err)
	equal(t, "the lease's life", r.alive(r.leaseOf("x")), true)
}

func TestOnlyTheHeadOfAQueueAsks(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	first := r.rival().lock("x")
	head := r.acquireLater(within(t, soon), "x")
	r.awaitEvents(etcdlock.EventRefused, 1)
	for _, err := range together(50, func(int) error { _, err := r.Acquire(briefly(), "x"); return err }) {
		equal(t, "a caller's running out of time", errors.Is(err, context.DeadlineExceeded), true)
	}
	equal(t, "the callers that etcd refused", len(r.reported(etcdlock.EventRefused)), 1)
	_, err := r.TryAcquire(t.Context(), "x") // It joins no queue.
	isError(t, err, etcdlock.ErrHeld)
	noError(t, first.Release(t.Context()))
	_, err = head()
	noError(t, err)
}

func TestAcquireThatIsCutShortNamesTheGrantInItsWay(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	r := newRig(t, etcdlock.Config{OnEvent: func(etcdlock.Event) { cancel() }})
	first := r.rival().lock("x")
	_, err := r.Acquire(ctx, "x")
	isError(t, err, context.Canceled, etcdlock.ErrHeld)
	held, _ := errors.AsType[*etcdlock.HeldError](err)
	equal(t, "the token in the way", held.Token, first.Token())
}

func TestOutageIsReportedOnTimeAndNeverAsHeld(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	g := r.lock("x").Grant()
	waiter, stop := context.WithCancel(t.Context())
	refusedEarlier := r.acquireLater(waiter, "x")
	r.awaitEvents(etcdlock.EventRefused, 1)
	r.link.Cut()

	calls := []func(context.Context) error{
		func(ctx context.Context) error { _, err := r.TryAcquire(ctx, "x"); return err },
		func(ctx context.Context) error { _, err := r.Inspect(ctx, "x"); return err },
		func(ctx context.Context) error { _, err := r.Renew(ctx, g); return err },
		func(ctx context.Context) error { return r.Release(ctx, g) },
		func(ctx context.Context) (err error) {
			for _, err = range r.List(ctx) { //nolint:revive // The last item is the error.
			}
			return err
		},
	}
	// That these match the context's error shows that they did not wait for the Client's own limit.
	for _, err := range together(len(calls), func(i int) error { return calls[i](briefly()) }) {
		isError(t, err, context.DeadlineExceeded, etcdlock.ErrUnavailable)
	}
	for _, err := range together(len(calls), func(i int) error { return calls[i](within(t, soon)) }) {
		isError(t, err, etcdlock.ErrUnavailable)
	}
	_, err := r.Acquire(briefly(), "x")
	isError(t, err, context.DeadlineExceeded, etcdlock.ErrUnavailable)
	stop()
	_, err = refusedEarlier()
	isError(t, err, context.Canceled, etcdlock.ErrUnavailable)
}

func TestOutageThatBeginsWhileTheHintIsPutIsNotReportedAsHeld(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.put(r.key("x"), "rival")
	r.onClaim(func(context.Context) error { r.link.Cut(); return nil })
	_, err := r.Acquire(within(t, soon), "x", etcdlock.WithMaxWait(4*time.Second))
	isError(t, err, etcdlock.ErrUnavailable)
}

func TestNoQuorumMeansNoGrantAndAcquireRidesItOut(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t, etcdtest.WithMembers(3)), etcdlock.Config{TTL: 3 * time.Second}, nil)
	held, err := r.Acquire(within(t, soon), "held")
	noError(t, err)
	leader := r.cluster.Leader()
	r.cluster.StopMember((leader + 1) % 3)
	r.cluster.StopMember((leader + 2) % 3)
	waiter := r.acquireLater(within(t, 2*soon), "x")
	_, err = r.TryAcquire(t.Context(), "y")
	isError(t, err, etcdlock.ErrUnavailable)
	awaitEnd(t, held, etcdlock.ErrLost)
	r.cluster.RestartMember((leader + 1) % 3)
	_, err = waiter()
	noError(t, err)
}

func TestAcquireStopsWhenTheEtcdClientIsClosed(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	noError(t, r.etcd.Close())
	_, err := r.Acquire(within(t, soon), "x")
	isError(t, err, etcdlock.ErrClosed)
	if n := r.sent(); n >= 100 {
		t.Fatalf("%d requests: it waited for the etcd client to run out of retries", n)
	}
}

func TestWaiterIsQuietBesideABusyNeighbour(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	other := r.rival()
	other.lock("x")
	r.acquireLater(t.Context(), "x")
	r.awaitWatch()
	before := r.sent("Txn", "Read")
	for ctx, name := within(t, 2*time.Second), neighbourOf("x"); ctx.Err() == nil; {
		noError(t, other.lock(name).Release(t.Context()))
	}
	if n := r.sent("Txn", "Read") - before; n > 10 {
		t.Fatalf("%d requests, with no release", n)
	}
}
