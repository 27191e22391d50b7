package etcdlock

// When a line asks etcd, on fake time.

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

var (
	granted = []outcome{{wrote: true, revision: 9}}
	refused = []outcome{{record: &mvccpb.KeyValue{ModRevision: 7}, revision: 8}}
)

// stockLeases gives the Client spare leases that stay fit for the whole test.
func stockLeases(c *Client) {
	later := time.Now().Add(time.Hour)
	for range 10 {
		c.returnLease(lease{id: 1, ttl: c.cfg.TTL, born: later, confirmed: later})
	}
}

func TestReleaseWakesAWaiterAtOnceWheneverItFalls(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		w, began := &c.waiterWatches, time.Now()
		f := w.feeds[Shard("x")]
		time.AfterFunc(time.Second, func() { w.changed(f, "x", 9); w.changed(f, "neighbour", 11) }) // No news.
		time.AfterFunc(2*time.Second, func() { w.changed(f, "x", 12) })
		for range 2 { // The second time, the release comes before the subscription.
			p := newPace()
			p.seenAt, p.due = 10, began.Add(time.Hour)
			stop := w.subscribe("x", 10, p.released)
			p.wait(t.Context())
			stop()
			took(t, "waking", began, 2*time.Second, 2*time.Second)
		}
	})
}

func TestWaiterWatchesAGrantThatStandsButNotAHotLock(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		var asked, token atomic.Int64
		began := time.Now()
		c.grants.send = func(context.Context, []*change) ([]outcome, error) {
			if asked.Add(1); time.Since(began) < time.Second {
				token.Add(1)
			}
			return []outcome{{record: &mvccpb.KeyValue{ModRevision: token.Load()}, revision: token.Load()}}, nil
		}
		stockLeases(c)
		ctx, cancel := context.WithTimeout(t.Context(), 2500*time.Millisecond)
		defer cancel()
		var wg sync.WaitGroup
		defer wg.Wait()
		wg.Go(func() { _, _ = c.await(ctx, &claim{name: "x"}) })
		for _, phase := range []struct {
			name        string
			lasts       time.Duration
			least, most int64
			watchers    int
		}{
			{"changing hands", time.Second, 33, 103, 0},
			{"settling", 100 * time.Millisecond, 1, 4, 1},
			{"standing", time.Second, 1, 5, 1},
		} {
			time.Sleep(phase.lasts)
			synctest.Wait()
			c.waiterWatches.mu.Lock()
			n, watchers := asked.Swap(0), len(c.waiterWatches.feeds[Shard("x")].subscribers)
			c.waiterWatches.mu.Unlock()
			if n < phase.least || n > phase.most || watchers != phase.watchers {
				t.Fatalf("%s: asked %d times, with %d watching", phase.name, n, watchers)
			}
		}
	})
}

func TestHolderThatComesStraightBackGivesWayForAMoment(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		const roundTrip = 2 * time.Millisecond
		c.releases.send = func(context.Context, []*change) ([]outcome, error) {
			time.Sleep(roundTrip)
			return []outcome{{wrote: true}}, nil
		}
		c.grants.send = func(context.Context, []*change) ([]outcome, error) { return granted, nil }
		for hold, want := range map[time.Duration]time.Duration{
			time.Millisecond: 0, 8 * time.Millisecond: 2 * time.Millisecond, time.Second: 3 * roundTrip,
		} {
			l := heldLock(t, c, 0, func() uint64 { return 2 })
			time.Sleep(hold)
			if err := l.Release(t.Context()); err != nil {
				t.Fatal(err)
			}
			began := time.Now()
			if _, err := c.await(t.Context(), &claim{name: "x"}); err != nil {
				t.Fatal(err)
			}
			took(t, "the next acquire", began, want, want)
			synctest.Wait()
		}
	})
}

func TestOwnReleaseWakesTheLineWithoutAWatch(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		stockLeases(c)
		l := heldLock(t, c, 0, func() uint64 { return 2 })
		c.releases.send = func(context.Context, []*change) ([]outcome, error) { return granted, nil }
		c.grants.send = func(context.Context, []*change) ([]outcome, error) {
			if l.Err() == nil {
				return refused, nil
			}
			return granted, nil
		}
		began := time.Now()
		time.AfterFunc(2*time.Second, func() { _ = l.Release(t.Context()) })
		if _, err := c.await(t.Context(), &claim{name: "x"}); err != nil {
			t.Fatal(err)
		}
		took(t, "the wait", began, 2*time.Second, 2*time.Second)
		synctest.Wait()
		if lines, watchers := len(c.lines), len(c.waiterWatches.feeds[Shard("x")].subscribers); lines+watchers > 0 {
			t.Fatalf("%d lines and %d watchers are left", lines, watchers)
		}
	})
}

// On real time a pause could make the head's request overdue, and so its outcome an outage.
func TestAllInALineShareTheHeadsOutcome(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		stockLeases(c)
		c.grants.send = func(context.Context, []*change) ([]outcome, error) { return refused, nil }
		var wg sync.WaitGroup
		for i := range 50 {
			wg.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), time.Second-time.Duration(i)*time.Millisecond) // The head stays longest.
				defer cancel()
				_, err := c.await(ctx, &claim{name: "x"})
				if held, ok := errors.AsType[*HeldError](err); !ok || held.Token != 7 {
					t.Errorf("caller %d got %v", i, err)
				}
			})
			synctest.Wait()
		}
		wg.Wait()
	})
}

// Each caller reaches the head with 20 ms left, which is less than any poll.
func TestLineOfHurriedCallersDoesNotLiveOnAnOldRefusal(t *testing.T) {
	onFakeTime(t, func(t *testing.T, c *Client) {
		stockLeases(c)
		began := time.Now()
		c.grants.send = func(context.Context, []*change) ([]outcome, error) {
			if time.Since(began) < 2*time.Second {
				return refused, nil
			}
			return nil, rpctypes.ErrTooManyRequests
		}
		var wg sync.WaitGroup
		for range 250 {
			wg.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				_, err := c.await(ctx, &claim{name: "x"})
				if at := time.Since(began); at < 2*time.Second && !errors.Is(err, ErrHeld) ||
					at > 4*time.Second && !errors.Is(err, ErrUnavailable) {
					t.Errorf("after %v: %v", at, err)
				}
			})
			time.Sleep(20 * time.Millisecond)
		}
		wg.Wait()
	})
}

func TestCancelledAcquireIsNoOutageUntilItsRequestIsOverdue(t *testing.T) {
	for after, outage := range map[time.Duration]bool{500 * time.Millisecond: false, 700 * time.Millisecond: true} {
		onFakeTime(t, func(t *testing.T, c *Client) {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(after, cancel)
			for range maxLeaseRequests { // The request for a lease hangs behind these.
				c.leases.slots <- struct{}{}
			}
			err := c.call(ctx, "acquire", "x", func(ctx context.Context) error { _, err := c.await(ctx, &claim{name: "x"}); return err })
			if !errors.Is(err, context.Canceled) || errors.Is(err, ErrUnavailable) != outage {
				t.Fatalf("after %v: %v", after, err)
			}
		})
	}
}
