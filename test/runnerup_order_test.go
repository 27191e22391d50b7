package test

// Every waiter has its turn, in about the order in which it began to wait. The tests that time a wait are not parallel, so
// that the time is the waiter's own.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// The earlier a waiter, the further it is from etcd, so that it would lose every race. The second is behind the first in one
// Client. Each holds the lock until the next has had time to take the hint.
func TestWaitersAreServedInTheOrderInWhichTheyBeganToWait(t *testing.T) {
	t.Parallel()
	for name, free := range map[string]func(*rig, *etcdlock.Lock){
		"released":    func(r *rig, lock *etcdlock.Lock) { noError(r.t, lock.Release(r.t.Context())) },
		"forced free": func(r *rig, lock *etcdlock.Lock) { noError(r.t, r.rival().Release(r.t.Context(), lock.Grant())) },
		"expired":     func(r *rig, _ *etcdlock.Lock) { r.cluster.ExpireLease(r.key("x")) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			mostly(t, func() error { return serveInOrder(t, free) })
		})
	}
}

func serveInOrder(t *testing.T, free func(*rig, *etcdlock.Lock)) error {
	holder := newRig(t, etcdlock.Config{TTL: longTTL})
	far, middle, near := holder.contender(), holder.contender(), holder.contender()
	far.link.Delay(40 * time.Millisecond)
	middle.link.Delay(15 * time.Millisecond)
	lock := holder.lock("x")
	waiters := []struct {
		contender
		take way
	}{{far, byHand("x")}, {far, byDo("x")}, {middle, byDoAll("x", "y")}, {near, byDo("x")}, {holder.contender(), byHand("x")}}

	ctx, cancel := context.WithTimeout(t.Context(), 2*soon)
	defer cancel()
	served, finish := make(chan int, len(waiters)), make(chan struct{})
	for i, w := range waiters {
		waiting := w.Stats().Waiting
		later(func() error {
			return w.take(ctx, w.Client, func(context.Context, etcdlock.Grant) error {
				served <- i
				select {
				case <-finish:
				case <-ctx.Done():
				}
				return nil
			})
		})
		eventually(t, "it to wait", func() bool { return w.Stats().Waiting > waiting })
		w.awaitEvents(etcdlock.EventRefused, 1)
	}
	for i, w := range waiters {
		if w.awaitHint("x"); i == 0 {
			free(holder, lock)
		} else {
			finish <- struct{}{}
		}
		eventually(t, "a grant", func() bool { return len(served) > 0 })
		if got := <-served; got != i {
			return fmt.Errorf("waiter %d was served in turn %d", got, i)
		}
	}
	return nil
}

// In an exact queue, each wait would see 7 grants to others.
func TestNoneOfEightBusyClientsIsPassedForMoreThanThreeRounds(t *testing.T) {
	t.Parallel()
	const clients, rounds = 8, 5
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	var all []contender
	for range clients {
		all = append(all, r.contender())
	}
	all[0].link.Delay(10 * time.Millisecond)
	mostly(t, func() error {
		var grants atomic.Int32
		worst := make([]int32, clients)
		noError(t, errors.Join(together(clients, func(i int) (err error) {
			for err == nil && grants.Load() < clients*rounds {
				before := grants.Load()
				err = all[i].Do(within(t, 4*soon), "x", func(context.Context, etcdlock.Token) error {
					worst[i] = max(worst[i], grants.Add(1)-1-before)
					<-time.After(20 * time.Millisecond)
					return nil
				})
			}
			return err
		})...))
		return limited(t, "the most grants to others during one wait", slices.Max(worst), 3*(clients-1))
	})
}

func TestDistantRivalOfTwoBusyGoroutinesHasItsTurnWithinThreeSeconds(t *testing.T) {
	near := newRig(t, etcdlock.Config{TTL: longTTL})
	near.keepBusy(byDo("x"), holdFor(150*time.Millisecond))
	near.keepBusy(byDo("x"), holdFor(150*time.Millisecond))
	near.awaitEvents(etcdlock.EventGranted, 2)
	mostly(t, func() error {
		far := near.rival()
		far.link.Delay(35 * time.Millisecond)
		return limited(t, "the rival's wait", far.waitOf(byDo("x")), 3*time.Second)
	})
}

func TestDoAllOfTwoBusyNamesHasItsTurnWithinThreeSeconds(t *testing.T) {
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	for _, name := range []string{"a", "a", "b", "b"} {
		other := r.contender()
		other.keepBusy(byDo(name), holdFor(100*time.Millisecond))
		other.awaitEvents(etcdlock.EventGranted, 2)
	}
	mostly(t, func() error { return limited(t, "the wait", r.waitOf(byDoAll("a", "b")), 3*time.Second) })
}

// The hint is taken by its value. A compare of its revision would fail whenever nearer waiters had changed it meanwhile.
func TestEarlierWaiterTakesAHintThatChangedWhileItsRequestWasOnItsWay(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL}).contender()
	r.put(r.key("x"), "rival")
	r.onClaim(func(ctx context.Context) error {
		if hint, err := shared.Client().Get(ctx, r.hintKey("x")); err != nil || hint.Count > 0 && hint.Kvs[0].Lease == r.lease {
			return err
		}
		_, err := shared.Client().Put(ctx, r.hintKey("x"), "f is later than any revision")
		return err
	})
	r.acquireLater(t.Context(), "x")
	r.awaitHint("x")
}

// The waiter has read that there is no runner-up, and an earlier waiter's request then arrives before its own.
func TestLaterWaiterLeavesTheHintOfAnEarlierOne(t *testing.T) {
	t.Parallel()
	late := newRig(t, etcdlock.Config{TTL: longTTL}).contender()
	late.put(late.key("x"), "rival")
	late.onClaim(func(ctx context.Context) error {
		_, err := shared.Client().Put(ctx, late.hintKey("x"), "0")
		return err
	})
	late.acquireLater(t.Context(), "x")
	eventually(t, "its request for the hint", func() bool { return len(late.claims()) > 0 })
	read := late.keysRead()
	eventually(t, "it to read again", func() bool { return late.keysRead() > read })
	equal(t, "the hint", string(late.hintOf("x").Value), "0")
}

// If they tied, or each name had an order of its own, each call could keep one hint and wait for the other's.
func TestDoAllCallsRefusedAtOneRevisionAgreeOnWhichIsFirst(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL}, nil)
	calls := []contender{r.contender(), r.contender()}
	lock := r.lock("a")
	refused := make(chan struct{})
	var results []func() error
	for _, c := range calls {
		c.onClaim(func(ctx context.Context) error {
			select {
			case <-refused:
			case <-ctx.Done():
			}
			return nil
		})
		results = append(results, later(func() error { return c.DoAll(within(t, soon), []string{"a", "b"}, nothing) }))
		eventually(t, "its request for a hint", func() bool { return len(c.claims()) > 0 })
	}
	close(refused)
	a, b := calls[0].awaitHint("a"), calls[0].awaitHint("b")
	equal(t, "the second name's hint", string(b.Value), string(a.Value))
	second := string(calls[1].claims()[0].Value)
	equal(t, "the revision of the second call's hint", second[:16], string(a.Value[:16]))
	equal(t, "its being later all the same", second > string(a.Value), true)
	noError(t, errors.Join(lock.Release(t.Context()), results[0](), results[1]()))
	r.awaitEmpty()
}

// etcd refuses a request that writes one key twice, and these calls' requests for one hint are batched.
func TestSetsOfOneClientThatShareANameAllHaveTheirTurn(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.put(r.key("shared"), "rival")
	r.crowd(4)
	result := later(func() error {
		return errors.Join(together(8, func(i int) error {
			return r.DoAll(within(t, 2*soon), []string{"shared", fmt.Sprint(i)}, nothing)
		})...)
	})
	for _, name := range numbered("", 8) {
		r.awaitRunnerUp(name)
	}
	r.link.Heal()
	r.deleteRecord("shared")
	noError(t, result())
	r.awaitEmpty()
}
