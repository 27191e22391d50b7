package test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func TestShortJobsWithAMinHoldShareAboutOneLeaseASecond(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	began, leases := time.Now(), map[clientv3.LeaseID]bool{}
	for _, name := range numbered("job", 50) {
		noError(t, r.Do(t.Context(), name, nothing, etcdlock.WithMinHold(time.Minute)))
		leases[r.leaseOf(name)] = true
	}
	if took := time.Since(began); len(leases) > 2+int(took/time.Second) {
		t.Fatalf("50 jobs in %v left %d leases to lapse", took, len(leases))
	}
}

func TestQueuedCallerWhoseMaxWaitEndsIsToldOfTheHolder(t *testing.T) {
	for _, d := range []time.Duration{990 * time.Millisecond, time.Second, 1500 * time.Millisecond} {
		t.Run(d.String(), func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL})
			r.rival().lock("a")
			r.link.Delay(10 * time.Millisecond)
			r.acquireLater(t.Context(), "a")
			r.awaitEvents(etcdlock.EventRefused, 1)
			var wrong []error
			for _, err := range together(200, func(i int) error {
				time.Sleep(time.Duration(i) * 2 * time.Millisecond)
				return r.Do(t.Context(), "a", nothing, etcdlock.WithMaxWait(d))
			}) {
				if !errors.Is(err, etcdlock.ErrHeld) {
					wrong = append(wrong, err)
				}
			}
			if len(wrong) > 0 {
				t.Fatalf("%d of 200 callers were not told of the holder: %v", len(wrong), wrong[0])
			}
		})
	}
}

func TestMinHoldOutlastsAnExitAfterAReleaseThatMetAnOutage(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock := r.lock("a", etcdlock.WithMinHold(time.Hour))
	renewed := r.leaseOf("a")
	open := r.block("LeaseGrant")
	isError(t, lock.Release(briefly()), etcdlock.ErrUnavailable, context.DeadlineExceeded)
	open()
	eventually(t, "the record to move to a lease that outlasts the Client", func() bool { return r.leaseOf("a") != renewed })
}

// It sends megabytes, which under -race need the machine to themselves, so it is not parallel.
func TestOptionsTogetherAtTheLimitsInANamespace(t *testing.T) {
	for _, ops := range []uint{128, 64} {
		t.Run(fmt.Sprint(ops), func(t *testing.T) {
			cluster := etcdtest.New(t, etcdtest.WithConfig(func(c *embed.Config) {
				c.MaxTxnOps = ops
				c.WarningApplyDuration, c.WarningUnaryRequestDuration = time.Hour, time.Hour // A warning formats the whole request.
			}))
			etcd := cluster.NewClient(nil)
			etcd.KV, etcd.Watcher, etcd.Lease = namespace.NewKV(etcd.KV, "ns/"), namespace.NewWatcher(etcd.Watcher, "ns/"), namespace.NewLease(etcd.Lease, "ns/")
			open := func() *etcdlock.Client {
				c, err := etcdlock.New(etcd, etcdlock.Config{Prefix: strings.Repeat("p", 1024), Holder: strings.Repeat("h", 256), TTL: longTTL})
				noError(t, err)
				t.Cleanup(func() { noError(t, c.Close()) })
				return c
			}
			c, other, ctx := open(), open(), within(t, soon)
			names := numbered(strings.Repeat("n", 1020), 1024)
			note := strings.Repeat("x", 256)
			opts := []etcdlock.Option{etcdlock.WithNote(note), etcdlock.WithMinHold(time.Hour), etcdlock.WithMaxWait(soon)}
			noError(t, errors.Join(together(31, func(i int) error {
				return c.DoAll(ctx, names[32*i:][:32], nothing, opts...)
			})...))
			var waiter func() error
			err := c.DoAll(ctx, names[992:], func(ctx context.Context, token etcdlock.Token) error {
				resp, err := etcd.Txn(ctx).If(c.Cmp(names[1000], token)).Commit()
				noError(t, err)
				equal(t, "the compare", resp.Succeeded, true)
				isError(t, other.DoAny(ctx, names, func(context.Context, etcdlock.Grant) error { return nil }, etcdlock.WithMaxWait(0)), etcdlock.ErrHeld)
				waiter = later(func() error {
					return other.DoAny(t.Context(), names, func(context.Context, etcdlock.Grant) error { return other.Close() }, opts...)
				})
				eventually(t, "a waiter", func() bool { return other.Stats().Waiting == 1 })
				return nil
			}, etcdlock.WithNote(note))
			noError(t, err)
			isError(t, waiter(), etcdlock.ErrClosed)
			done := make(chan struct{})
			go func() {
				defer close(done)
				_ = c.DoAny(ctx, names, func(context.Context, etcdlock.Grant) error { runtime.Goexit(); return nil }, opts...)
			}()
			await(t, "the goroutine to exit", done)
			n := 0
			for g, err := range c.ListPrefix(ctx, names[0][:1020]) {
				noError(t, err)
				if n++; n%50 == 0 {
					record, err := c.Inspect(ctx, g.Name)
					noError(t, err)
					equal(t, "the note", record.Note, note)
				}
			}
			equal(t, "the names that are still taken", n, 994)
			equal(t, "Held", c.Stats().Held, 0)
			equal(t, "Granted", c.Stats().Granted, 1025)
		})
	}
}

// One at a time, at two round trips each, most of these callers do not reach their turn within WithMaxWait.
func TestCallersOfDoAnyAreNotRefusedWhileMostNamesAreFree(t *testing.T) {
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.link.Delay(50 * time.Millisecond)
	const callers = 30
	mostly(t, func() error {
		var settled sync.WaitGroup
		settled.Add(callers)
		err := errors.Join(together(callers, func(int) error {
			settle := sync.OnceFunc(settled.Done)
			defer settle()
			return r.DoAny(t.Context(), numbered("slot", 100), func(context.Context, etcdlock.Grant) error {
				settle()
				settled.Wait()
				return nil
			}, etcdlock.WithMaxWait(time.Second))
		})...)
		if err != nil { // A pause can use up etcd's time to answer.
			isError(t, err, etcdlock.ErrUnavailable)
		}
		return err
	})
}

func TestDeniedDoAnyUsesUpNoLease(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.intercept(func(_ context.Context, request string, _ any) error {
		if request == "Txn" {
			return rpctypes.ErrGRPCPermissionDenied
		}
		return nil
	})
	for range 10 {
		err := r.DoAny(t.Context(), []string{"x", "y"}, func(context.Context, etcdlock.Grant) error { return nil })
		isError(t, err, rpctypes.ErrPermissionDenied)
	}
	equal(t, "the leases", r.leasesMade(), 1)
}

func TestDoAnyWhoseOwnRequestOutlastsItsMaxWaitIsUnavailable(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	names := []string{"x", "y"}
	noError(t, r.DoAny(t.Context(), names, func(ctx context.Context, _ etcdlock.Grant) error {
		r.link.Delay(600 * time.Millisecond) // Two round trips are more than etcd is given, and one is no outage.
		defer r.link.Delay(0)
		err := r.DoAny(ctx, names, func(context.Context, etcdlock.Grant) error { return nil }, etcdlock.WithMaxWait(time.Millisecond))
		isError(t, err, etcdlock.ErrUnavailable)
		return nil
	}))
}

func TestMinHoldMakesItsLeaseAgainIfThatEndedEarly(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	first, second := r.lock("a", etcdlock.WithMinHold(time.Hour)), r.lock("b", etcdlock.WithMinHold(time.Hour))
	renewed := r.leaseOf("b")
	noError(t, first.Release(t.Context()))
	r.cluster.ExpireLease(r.key("a"))
	if err := second.Release(t.Context()); err != nil { // After a pause it has a lease of its own.
		isError(t, err, etcdlock.ErrUnavailable)
	}
	eventually(t, "the record to move", func() bool { id := r.leaseOf("b"); return id != renewed && id != 0 })
}
