package test

// Who gets a lock that is in demand, and at what cost to etcd.

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

func TestTakingALockAgainWithNoRivalIsOneRoundTrip(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.costs("Txn Txn Txn Txn", func() {
		for range 2 {
			noError(t, byHand("x")(t.Context(), r.Client, noWork))
		}
	})
}

// After 3 s with a name, a Client gives way for 100 ms, but not past its caller's deadline.
func TestFreeLockIsAskedForHoweverNearTheDeadline(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	locks := r.lockMany(attempts)
	<-time.After(3 * time.Second) // The length of the hold.
	r.link.Delay(15 * time.Millisecond)
	for _, lock := range locks { // A pause can use the time up, so one that asks will do.
		noError(t, lock.Release(t.Context()))
		before := r.sent("Txn")
		if _, _ = r.Acquire(within(t, 70*time.Millisecond), lock.Grant().Name); r.sent("Txn") > before {
			return
		}
	}
	t.Fatal("no grant was sent")
}

func TestDistantRivalHasItsTurnWithinFiveSeconds(t *testing.T) {
	t.Parallel()
	promptly(t, 5*time.Second, func() time.Duration {
		near := newRig(t, etcdlock.Config{TTL: longTTL})
		far := near.rival()
		far.warm()
		far.link.Delay(40 * time.Millisecond)
		ctx, stop := context.WithCancel(t.Context())
		again := later(func() (err error) {
			for err == nil {
				err = near.Do(ctx, "x", func(context.Context, etcdlock.Token) error { <-time.After(250 * time.Millisecond); return nil })
			}
			return err
		})
		near.awaitEvents(etcdlock.EventGranted, 1)
		began := time.Now()
		if _, err := far.Acquire(within(t, 6*time.Second), "x"); !errors.Is(err, context.DeadlineExceeded) {
			noError(t, err)
		}
		took := time.Since(began)
		stop()
		equal(t, "the near Client's being cancelled", errors.Is(again(), context.Canceled), true)
		return took
	})
}

func TestHerdCostsEtcdAtMostTwentyRaftEntriesAGrant(t *testing.T) {
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	clients := make([]*etcdlock.Client, 40)
	for i := range clients {
		clients[i] = r.sibling()
	}
	noError(t, errors.Join(together(len(clients), func(i int) error {
		return clients[i].Do(within(t, 4*soon), "x", func(context.Context, etcdlock.Token) error { <-time.After(5 * time.Millisecond); return nil })
	})...))
	if entries := r.sent("Txn", "Nested", "Raise", "LeaseGrant"); entries > 20*len(clients) {
		t.Fatalf("%d entries for %d grants", entries, len(clients))
	}
}

func TestWaiterPollsWithReadsWhichCostNoRaftEntry(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		r.put(r.key("x"), "rival")
		r.put(r.key("y"), "rival")
		later(func() error { return take(t.Context(), r.Client, noWork) })
		r.awaitEvents(etcdlock.EventRefused, 1)
		// A pause can have the first grant hedged. Its copy and the deletes that follow it may come among the first polls.
		eventually(t, "five polls in a row without a write", func() bool {
			writes, reads := r.sent("Txn", "Nested"), r.sent("Read")
			eventually(t, "five polls", func() bool { return r.sent("Read") >= reads+5 })
			return r.sent("Txn", "Nested") == writes
		})
		equal(t, "the refusals reported", len(r.reported(etcdlock.EventRefused)), 1)
	})
}

func TestCallersOfOneClientAreServedInOrder(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	first := r.lock("x")
	var served atomic.Int32
	var results []func() error
	for i := range int32(5) {
		results = append(results, later(func() error {
			return r.Do(within(t, soon), "x", func(context.Context, etcdlock.Token) error {
				if !served.CompareAndSwap(i, i+1) {
					return errors.New("out of turn")
				}
				return nil
			})
		}))
		eventually(t, "it to wait", func() bool { return r.Stats().Waiting > int(i) })
		reads := r.sent("Read") // It is counted just before it joins the queue.
		eventually(t, "the head to poll", func() bool { return r.sent("Read") > reads })
	}
	noError(t, first.Release(t.Context()))
	for _, result := range results {
		noError(t, result())
	}
}
