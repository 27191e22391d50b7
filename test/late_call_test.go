package test

// Calls that are still under way when their lease or their lock has ended.

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

func TestCallWhoseLeaseHasEndedDeletesNoRecordOfALaterCall(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: 50 * time.Millisecond})
	id := r.warm()
	sent, applied, returned := make(chan struct{}), make(chan struct{}), make(chan struct{})
	// at signals when a holder's grant comes by, and then keeps it waiting.
	at := func(holder string, signal, until chan struct{}) *interceptor {
		once := sync.OnceFunc(func() { close(signal) })
		return new(interceptor(func(_ context.Context, kind string, request any) error {
			if kind == "Txn" && strings.Contains(fmt.Sprint(request), holder) {
				once()
				select {
				case <-until:
				case <-time.After(time.Second): // The first call may in turn be waiting for the second.
				}
			}
			return nil
		}))
	}
	r.before.Store(at("first", sent, applied))
	r.replied.Store(at("second", applied, returned))
	first := later(func() error {
		defer close(returned)
		_, err := r.TryAcquire(t.Context(), "a", etcdlock.WithHolder("first"))
		return err
	})
	await(t, "the first grant", sent)
	_, err := shared.Client().Revoke(t.Context(), id)
	noError(t, err)
	eventually(t, "the lease to be given up", func() bool { return r.Stats().Leases == 0 })

	second, err := r.TryAcquire(t.Context(), "a", etcdlock.WithHolder("second"))
	if first() == nil { // After a pause the first call can get there first.
		isError(t, err, etcdlock.ErrHeld)
		return
	}
	noError(t, err)
	record, err := r.Inspect(t.Context(), "a")
	noError(t, err)
	equal(t, "the record", record.Grant, second.Grant())
}

func TestReleaseThatGivesUpBehindADetachStillFreesTheLock(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock := r.lock("a")
	grants, open := r.sent("LeaseGrant"), r.block("LeaseGrant")
	detached := later(func() error { _, err := lock.Detach(); return err })
	eventually(t, "Detach to ask for a lease", func() bool { return r.sent("LeaseGrant") > grants })
	isError(t, lock.Release(briefly()), etcdlock.ErrUnavailable, context.DeadlineExceeded)
	open()
	isError(t, detached(), etcdlock.ErrReleased)
	r.awaitFree("a")
}
