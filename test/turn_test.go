package test

// Turns within one Client, and what a turn costs etcd.

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

func TestTakingALockAgainWithNoRivalIsOneRoundTrip(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.costs("Txn Txn Txn Txn", func() {
		for range 2 {
			noError(t, byHand("x")(t.Context(), r.Client, noWork))
		}
	})
}

func TestHerdCostsEtcdAtMostEightRaftEntriesAGrant(t *testing.T) {
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	clients := make([]*etcdlock.Client, 40)
	for i := range clients {
		clients[i] = r.sibling()
		noError(t, clients[i].Do(within(t, soon), "warm-up", nothing))
	}
	mostly(t, func() error {
		before := r.raftEntries()
		noError(t, errors.Join(together(len(clients), func(i int) error {
			return byDo("x")(within(t, 4*soon), clients[i], holdFor(5*time.Millisecond))
		})...))
		return limited(t, "the raft entries of 40 grants", r.raftEntries()-before, 8*len(clients))
	})
}

// Each change of holder makes the waiter look again.
func TestWaiterAsksAgainWithReadsWhichCostNoRaftEntry(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		r.put(r.key("x"), "rival")
		r.put(r.key("y"), "rival")
		later(func() error { return take(t.Context(), r.Client, noWork) })
		r.awaitWatch()
		changeHolder := func() {
			token := etcdlock.Token(r.put(r.key("x"), "rival"))
			eventually(t, "a refusal by the new holder", func() bool {
				return slices.ContainsFunc(r.reported(etcdlock.EventRefused), func(e etcdlock.Event) bool {
					return refusedBy(t, e.Err).Token == token
				})
			})
		}
		changeHolder() // The waiter has taken its hints by the time that it looks again.
		entries := r.raftEntries()
		for range 5 {
			changeHolder()
		}
		equal(t, "the raft entries since", r.raftEntries()-entries, 0)
		equal(t, "the refusals reported", len(r.reported(etcdlock.EventRefused)), 7)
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
		for range 3 { // It is counted just before it joins the queue, which nothing shows. These give it time to.
			r.holds("x", first.Token())
		}
	}
	noError(t, first.Release(t.Context()))
	for _, result := range results {
		noError(t, result())
	}
}
