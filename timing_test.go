package etcdlock

// These tests run on fake time, and so without etcd: each gives the part under test answers at chosen moments.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func onFakeTime(t *testing.T, test func(*testing.T, *Client)) {
	synctest.Test(t, func(t *testing.T) {
		c, err := New(clientv3.NewCtxClient(context.Background()), Config{})
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		for shard := range Shards { // Watches that are open, and silent.
			for _, w := range []*watches{&c.holderWatches, &c.waiterWatches} {
				w.feeds[shard] = &feed{subscribers: map[string]map[*subscriber]struct{}{}, idle: time.AfterFunc(0, func() {})}
			}
		}
		test(t, c)
	})
}

func took(t *testing.T, what string, since time.Time, least, most time.Duration) {
	t.Helper()
	if d := time.Since(since); d < least || d > most {
		t.Fatalf("%s took %v; want %v to %v", what, d, least, most)
	}
}

func TestSlowAttemptGetsCompanyAndIsNotCancelled(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		var attempts atomic.Int64
		began := time.Now()
		winner, err := ask(t.Context(), c, c.clock(), func(ctx context.Context) (int64, error) {
			n := attempts.Add(1)
			if !sleep(ctx, 2*time.Second) {
				return 0, ctx.Err()
			}
			return n, nil
		})
		took(t, "a slow link", began, 2*time.Second, 2*time.Second)
		if winner != 1 || err != nil || attempts.Load() < 4 {
			t.Fatalf("attempt %d of %d won: %v", winner, attempts.Load(), err)
		}

		attempts.Store(0)
		began = time.Now()
		_, err = ask(t.Context(), c, c.clock(), func(ctx context.Context) (int64, error) {
			if attempts.Add(1) <= 2 {
				<-ctx.Done()
			}
			return 0, ctx.Err()
		})
		took(t, "getting past two frozen attempts", began, 300*time.Millisecond, 900*time.Millisecond)
		if err != nil {
			t.Fatal(err)
		}
	})
}

func TestSlowEtcdIsNotMadeSlowerAndABurstIsServedInTurn(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		const burst = 10 * maxLeaseRequests
		run := func(delay time.Duration) (attempts, failures int64) {
			var sent, failed atomic.Int64
			var wg sync.WaitGroup
			for range burst {
				wg.Go(func() {
					if _, err := inLeaseSlot(t.Context(), c, func(began int64) (bool, error) {
						return ask(t.Context(), c, began, func(ctx context.Context) (bool, error) {
							sent.Add(1)
							return sleep(ctx, delay), ctx.Err()
						})
					}); err != nil {
						failed.Add(1)
					}
				})
			}
			wg.Wait()
			return sent.Load(), failed.Load()
		}
		if attempts, failures := run(2 * time.Second); failures > 0 || attempts > burst*3/2 {
			t.Fatalf("%d requests made %d attempts, and %d failed", burst, attempts, failures)
		}
		began := time.Now()
		if _, failures := run(time.Hour); failures != burst {
			t.Fatalf("%d of %d failed in an outage", failures, burst)
		}
		took(t, "giving up", began, requestTimeout, requestTimeout)
	})
}

func TestRequestGivesUpAfterFiveSecondsOrOnALastingError(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		for _, kind := range []struct {
			failure, want error
			after         time.Duration
		}{
			{context.DeadlineExceeded, ErrUnavailable, 5 * time.Second},
			{rpctypes.ErrNoLeader, ErrUnavailable, 5 * time.Second},
			{rpctypes.ErrTooManyRequests, ErrUnavailable, 5 * time.Second},
			{errors.New("not a primary lessor"), ErrUnavailable, 5 * time.Second},
			{rpctypes.ErrNoSpace, rpctypes.ErrNoSpace, 0},
			{rpctypes.ErrPermissionDenied, rpctypes.ErrPermissionDenied, 0},
		} {
			began := time.Now()
			_, err := ask(t.Context(), c, c.clock(), func(context.Context) (int, error) { return 0, kind.failure })
			took(t, kind.failure.Error(), began, kind.after, kind.after)
			if !errors.Is(err, kind.want) || errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("%v became %v", kind.failure, err)
			}
		}
	})
}

func TestLoneCallGoesAtOnceAndACallerWhoLeavesFailsNoOther(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		const roundTrip = 10 * time.Millisecond
		var sent []string
		b := newBatcher(c, func(ctx context.Context, requests []int) ([]int, error) {
			sent = append(sent, fmt.Sprint(requests))
			sleep(ctx, roundTrip)
			return requests, ctx.Err()
		})
		began := time.Now()
		var wg sync.WaitGroup
		for i, want := range []struct {
			patience, took time.Duration
			doubt, failed  bool
		}{
			{time.Hour, roundTrip, false, false},
			{roundTrip / 2, roundTrip / 2, false, true},        // It leaves the queue.
			{roundTrip * 3 / 2, roundTrip * 3 / 2, true, true}, // It leaves after being sent.
			{time.Hour, 2 * roundTrip, false, false},
		} {
			wg.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), want.patience)
				defer cancel()
				answer, doubt, err := b.do(ctx, i)
				if doubt != want.doubt || (err != nil) != want.failed || err == nil && answer != i || time.Since(began) != want.took {
					t.Errorf("caller %d got %d, %v, %v after %v", i, answer, doubt, err, time.Since(began))
				}
			})
			synctest.Wait()
		}
		wg.Wait()
		if !slices.Equal(sent, []string{"[0]", "[2 3]"}) {
			t.Fatalf("sent %v", sent)
		}
	})
}

func TestLoneCallOutlastsAFirstAttemptThatHangsOrFails(t *testing.T) {
	const never = time.Hour
	for name, test := range map[string]struct {
		first, second, caller, took time.Duration // each attempt's time, the caller's limit, and the call's time
		failure                     error         // of the first attempt
		answer                      int64         // the attempt that gave it
		doubt                       bool
	}{
		"hangs":           {first: never, caller: never, took: 300 * time.Millisecond, answer: 2, doubt: true},
		"is slow":         {first: 400 * time.Millisecond, second: never, caller: never, took: 400 * time.Millisecond, answer: 1, doubt: true},
		"fails":           {failure: rpctypes.ErrTimeout, caller: never, answer: 2, doubt: true},
		"is rejected":     {failure: rpctypes.ErrPermissionDenied, caller: never},
		"is left":         {first: never, caller: time.Millisecond, took: time.Millisecond, doubt: true},
		"is left later":   {first: never, second: never, caller: time.Second, took: time.Second, doubt: true},
		"meets an outage": {first: never, second: never, caller: never, took: requestTimeout, doubt: true},
	} {
		onFakeTime(t, func(t *testing.T, c *Client) {
			var attempts atomic.Int64
			b := newBatcher(c, func(ctx context.Context, _ []int) ([]int64, error) {
				n, lasts, err := attempts.Add(1), test.first, test.failure
				if n > 1 {
					lasts, err = test.second, nil
				}
				sleep(ctx, lasts)
				return []int64{n}, cmp.Or(ctx.Err(), err)
			})
			ctx, cancel := context.WithTimeout(t.Context(), test.caller)
			defer cancel()
			began := time.Now()
			answer, doubt, err := b.do(ctx, 0)
			took(t, "a call whose first attempt "+name, began, test.took, test.took)
			synctest.Wait()
			if answer != test.answer || doubt != test.doubt || (err == nil) != (answer > 0) || b.lanes != 0 {
				t.Fatalf("first attempt %s: got %d, %v, %v, and %d lanes are in use", name, answer, doubt, err, b.lanes)
			}
		})
	}
}

func TestReleaseOnASlowLinkStillReportsALoss(t *testing.T) {
	for range 100 { // Copies of the request go at random times.
		onFakeTime(t, func(t *testing.T, c *Client) {
			var attempts atomic.Int64
			c.releases.send = func(ctx context.Context, changes []*change) ([]outcome, error) {
				sleep(ctx, 2*time.Second+time.Duration(min(attempts.Add(1)-1, 1))*200*time.Millisecond)
				return make([]outcome, len(changes)), ctx.Err()
			}
			if err := c.Release(t.Context(), Grant{Name: "x", Holder: "a", Token: 7}); !errors.Is(err, ErrLost) {
				t.Fatalf("releasing a missing record gave %v", err)
			}
		})
	}
}

func TestReleaseHearsFromItsOtherAttemptAfterAPause(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		b, doubted := c.releases, make(chan bool)
		release := b.newTicket(nil)
		release.sent = 1 // One attempt has found no record, and another is under way.
		close(release.done)
		go func() { _, doubt, _ := b.wait(t.Context(), release); doubted <- doubt }()
		synctest.Wait()
		c.born = c.born.Add(-time.Minute) // The clock jumps, as it seems to in a pause.
		time.Sleep(100 * time.Millisecond)
		b.mu.Lock()
		release.sent = 0 // That one found none either.
		b.mu.Unlock()
		if <-doubted {
			t.Fatal("the release takes a loss for its own work")
		}
	})
}

// heldLock returns a lock whose renewals are answered after delay, for as long as term returns one above zero. The
// reads are in term 2.
func heldLock(t *testing.T, c *Client, delay time.Duration, term func() uint64) *Lock {
	c.keepalives.send = func(ctx context.Context, _ []clientv3.LeaseID) ([]keepalive, error) {
		answer := keepalive{ttl: c.cfg.TTL, term: term()}
		if sleep(ctx, delay); answer.term == 0 {
			<-ctx.Done()
		}
		return []keepalive{answer}, ctx.Err()
	}
	c.reads.send = func(context.Context, []string) ([]outcome, error) {
		return []outcome{{term: 2, record: &mvccpb.KeyValue{Value: []byte("a"), ModRevision: 7, Lease: 1}}}, nil
	}
	l, err := c.newLock(t.Context(), &claim{name: "x", holder: "a"}, 7, lease{id: 1, ttl: c.cfg.TTL, born: time.Now(), confirmed: time.Now()})
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func TestLockEndsNineTenthsOfATTLAfterTheLastGoodRenewalWasSent(t *testing.T) {
	for name, later := range map[string]uint64{"silence": 0, "a former leader's answers": 1} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, c *Client) {
				began := time.Now()
				l := heldLock(t, c, 2*time.Second, func() uint64 {
					if time.Since(began) <= 6*time.Second { // The renewals at 3 s and 6 s.
						return 2
					}
					return later
				})
				<-l.Context().Done()
				took(t, "the lock", began, 15*time.Second, 15*time.Second)
				if !errors.Is(l.Err(), ErrLost) {
					t.Fatal(l.Err())
				}
			})
		})
	}
}

func TestFailedRenewalIsTriedAgainAtOnce(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		var attempts atomic.Uint64
		l := heldLock(t, c, 0, func() uint64 { return attempts.Add(1) })
		time.Sleep(3*time.Second + 20*time.Millisecond)
		if left := time.Until(l.ValidUntil()); attempts.Load() != 2 || left < 8900*time.Millisecond {
			t.Fatalf("%v left after %d attempts", left, attempts.Load())
		}
	})
}

func TestErrIsRightAfterAPauseBeforeAnyTimerFires(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		l := heldLock(t, c, 0, func() uint64 { return 2 })
		l.expiry.Stop()
		l.upkeep.Stop()
		time.Sleep(9 * time.Second)
		l.renewed(time.Now(), c.cfg.TTL) // A late answer revives nothing.
		if !errors.Is(l.Err(), ErrLost) || l.Context().Err() == nil {
			t.Fatal(l.Err())
		}
	})
}

func TestOnlyAFreshAndUndoubtedLeaseIsReused(t *testing.T) {
	now := time.Now()
	for _, c := range []struct {
		confirmed, born time.Duration
		doubt, want     bool
	}{
		{2 * time.Second, 29 * time.Second, false, true},
		{3 * time.Second, 3 * time.Second, false, false},
		{0, 30 * time.Second, false, false},
		{0, 0, true, false},
	} {
		l := lease{ttl: 10 * time.Second, confirmed: now.Add(-c.confirmed), born: now.Add(-c.born), doubt: c.doubt}
		if got := l.reusable(now, 3*time.Second); got != c.want {
			t.Errorf("%+v: reusable is %v", c, got)
		}
	}
}

// silentLeases never answers a request for a lease.
type silentLeases struct{ clientv3.Lease }

func (silentLeases) Grant(ctx context.Context, _ int64) (*clientv3.LeaseGrantResponse, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestCallerInLineForANewLeaseTakesASpareUnlessEtcdIsSilent(t *testing.T) {
	for _, answering := range []bool{true, false} {
		onFakeTime(t, func(t *testing.T, c *Client) {
			c.etcd.Lease = silentLeases{}
			for range maxLeaseRequests {
				c.leases.slots <- struct{}{}
			}
			time.AfterFunc(requestTimeout, func() {
				if answering {
					c.noteAnswer(c.clock(), nil)
				}
				c.returnLease(lease{id: 7, ttl: c.cfg.TTL, born: time.Now(), confirmed: time.Now()})
				<-c.leases.slots
			})
			began := time.Now()
			l, err := c.takeLease(t.Context(), true)
			took(t, "the wait", began, requestTimeout, requestTimeout)
			if (l.id == 7) != answering || errors.Is(err, ErrUnavailable) == answering {
				t.Fatalf("answering is %v; got lease %d: %v", answering, l.id, err)
			}
		})
	}
}

func TestSlowOnEventIsToldWhatItMissedAndCannotHangClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, last := make(chan struct{}), Event{}
		q := eventQueue{deliver: func(e Event) { <-gate; last = e }}
		q.add(Event{})
		synctest.Wait()
		for range maxQueuedEvents + 3 {
			q.add(Event{})
		}
		close(gate)
		synctest.Wait()
		q.add(Event{})
		synctest.Wait()
		if last.Dropped != 3 {
			t.Fatalf("Dropped is %d", last.Dropped)
		}

		began, closed := time.Now(), make(chan struct{})
		q.deliver = func(Event) { q.close(); close(closed) }
		q.add(Event{})
		<-closed
		took(t, "closing from OnEvent", began, 0, requestTimeout)
	})
}
