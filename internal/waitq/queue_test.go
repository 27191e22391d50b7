package waitq_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/etcdlock/etcdlock/internal/faketime"
	"github.com/etcdlock/etcdlock/internal/waitq"
	"github.com/etcdlock/etcdlock/internal/watch"
)

const slack = 600 * ms

var (
	errHeld = errors.New("held")
	rivals  = waitq.Sighting{Token: 7, Rival: 1, Revision: 10}
)

// A fixture is a Client's queues, and their subscriptions.
type fixture struct {
	waitq.Queues
	t *testing.T

	mu      sync.Mutex
	watched map[string]func(watch.Event)
}

func onFakeTime(t *testing.T, test func(*testing.T, *fixture)) {
	t.Helper()
	faketime.Test(t, func(t *testing.T) {
		f := &fixture{t: t, watched: map[string]func(watch.Event){}}
		f.Rival = func(lease int64) int32 { return int32(lease) }
		f.Subscribe = func(key string, after int64, notify func(watch.Event)) func() {
			f.mu.Lock()
			defer f.mu.Unlock()
			if f.watched[key] != nil || after != rivals.Revision {
				t.Errorf("subscribed to %s twice, or after revision %d", key, after)
			}
			f.watched[key] = notify
			return func() {
				f.mu.Lock()
				defer f.mu.Unlock()
				delete(f.watched, key)
			}
		}
		test(t, f)
	})
}

func (f *fixture) watches() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.watched)
}

func (f *fixture) tell(key string, e watch.Event) {
	f.mu.Lock()
	notify := f.watched[key]
	f.mu.Unlock()
	notify(e)
}

// await returns how long the head had to wait.
func (f *fixture) await(q *waitq.Queue, deadline time.Time) (waited time.Duration, look bool) {
	began := time.Now()
	look, ok := q.Await(f.t.Context(), deadline, slack)
	if !ok {
		f.t.Fatal("the wait failed")
	}
	return time.Since(began), look
}

// standing returns a queue that has long been refused, and so next asks in 300 ms at the earliest.
func (f *fixture) standing(anyOne bool, keys ...string) *waitq.Queue {
	q := f.Join(keys, anyOne)
	for range 20 {
		f.await(q, time.Time{})
		q.Refused(time.Now(), rivals, errHeld)
	}
	return q
}

func TestCallersLeadInOrderAndOneAtATime(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		var wg sync.WaitGroup
		began := time.Now()
		for i, turn := range []time.Duration{0, 1, -1, 2, 3} {
			wg.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), max(turn, 0)*time.Minute+ms)
				defer cancel()
				q := f.Join([]string{"a"}, i%2 == 0) // Any one of one key is that key.
				defer q.Leave()
				led := q.Lead(ctx)
				if led != (turn >= 0) || led && time.Since(began) != turn*time.Second {
					t.Errorf("caller %d: leading is %v after %v", i, led, time.Since(began))
				}
				if led {
					time.Sleep(time.Second)
					q.Yield()
				}
			})
			synctest.Wait()
		}
		wg.Wait()
	})
}

func TestDifferentWishesHaveDifferentQueues(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		both := []string{"a", "b"}
		queues := []*waitq.Queue{f.Join(both, false), f.Join(both, true), f.Join(both[:1], false), f.Join([]string{"ab"}, false)}
		for i, q := range queues {
			if slices.Contains(queues[:i], q) {
				t.Errorf("wish %d shares a queue", i)
			}
		}
	})
}

func TestReleaseWakesTheHeadAtOnce(t *testing.T) {
	for name, c := range map[string]struct {
		keys []string
		news func(*fixture)
		look bool
	}{
		"a rival's":        {[]string{"a"}, func(f *fixture) { f.tell("a", watch.Event{Revision: 11}) }, false},
		"one in a gap":     {[]string{"a"}, func(f *fixture) { f.tell("a", watch.Event{Gap: true}) }, true},
		"of any key":       {[]string{"a", "b"}, func(f *fixture) { f.tell("b", watch.Event{Revision: 11}) }, true},
		"the Client's own": {[]string{"a"}, func(f *fixture) { f.Released(nil, []string{"a", "z"}, 11) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				q := f.standing(true, c.keys...)
				time.AfterFunc(100*ms, func() { c.news(f) })
				if waited, look := f.await(q, time.Time{}); waited != 100*ms || look != c.look {
					t.Fatalf("waited %v; reads is %v", waited, look)
				}
			})
		})
	}
}

func TestNewsOfTheNextHolderSavesAskingOnlyForASingleKey(t *testing.T) {
	for _, keys := range [][]string{{"a"}, {"a", "b"}} {
		onFakeTime(t, func(t *testing.T, f *fixture) {
			q := f.standing(true, keys...)
			f.tell("a", watch.Event{Revision: 11})
			f.tell(keys[len(keys)-1], watch.Event{Revision: 12, Put: &mvccpb.KeyValue{Lease: 1}})
			if waited, _ := f.await(q, time.Time{}); (waited > 0) != (len(keys) == 1) {
				t.Fatalf("waited %v for %v", waited, keys)
			}
		})
	}
}

func TestCallerBehindItsOwnClientsLockIsWokenWithoutAWatch(t *testing.T) {
	for _, releasedFirst := range []bool{false, true} {
		onFakeTime(t, func(t *testing.T, f *fixture) {
			keys, want := []string{"a"}, 40*ms
			q := f.Join(keys, false)
			if releasedFirst {
				f.Released(q, keys, 0)
				want = 0
			} else {
				time.AfterFunc(want, func() { f.Released(q, keys, 8) })
			}
			q.Granted(time.Now(), 7, errHeld)
			if waited, look := f.await(q, time.Time{}); waited != want || look || f.watches() > 0 {
				t.Fatalf("waited %v with %d watches; reads is %v", waited, f.watches(), look)
			}
		})
	}
}

func TestCallerBehindAGrantOfAnyOneKeyAsksAtOnce(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		q := f.Join([]string{"a", "b"}, true)
		q.Granted(time.Now(), 7, errHeld)
		if waited, _ := f.await(q, time.Time{}); waited != 0 {
			t.Fatalf("waited %v", waited)
		}
	})
}

func TestHolderThatComesStraightBackGivesWayButNeverPastItsDeadline(t *testing.T) {
	for left, want := range map[time.Duration]time.Duration{time.Second: 100 * ms, 140 * ms: 0, 40 * ms: 0} {
		onFakeTime(t, func(t *testing.T, f *fixture) {
			keys := []string{"a"}
			q := f.Join(keys, false)
			q.Granted(time.Now().Add(-30*ms), 7, errHeld)
			q.Leave()
			time.Sleep(3 * time.Second)
			f.Released(q, keys, 8)
			if waited, look := f.await(f.Join(keys, false), time.Now().Add(left)); waited != want || look {
				t.Fatalf("with %v left, waited %v; reads is %v", left, waited, look)
			}
		})
	}
}

func TestWaitEndsWithItsContextAndIsNoOutage(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		q, began := f.standing(false, "a"), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), 10*ms)
		defer cancel()
		if _, ok := q.Await(ctx, time.Time{}, slack); ok || time.Since(began) != 10*ms {
			t.Fatalf("got %v after %v", ok, time.Since(began))
		}
		time.Sleep(time.Minute)
		if overdue, latest := f.Join([]string{"a"}, false).Outcome(); overdue || !errors.Is(latest, errHeld) {
			t.Fatalf("another caller got %v, %v", overdue, latest)
		}
	})
}

func TestHurriedCallersDoNotLiveOnAnOldRefusal(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		q := f.standing(false, "a")
		for began := time.Now(); time.Since(began) < 2*slack; time.Sleep(20 * ms) { // Each head asks, and leaves unanswered.
			f.await(q, time.Now().Add(20*ms))
			if overdue, _ := q.Outcome(); overdue != (time.Since(began) > slack) {
				t.Fatalf("overdue is %v after %v", overdue, time.Since(began))
			}
		}
		q.Refused(time.Now(), rivals, errHeld)
		if overdue, _ := q.Outcome(); overdue {
			t.Fatal("an answer did not end the outage")
		}
	})
}

func TestQueueForgetsItsOutcomeWithItsLastCallerAndItsWatchesSoonAfter(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		keys := []string{"a", "b"}
		q := f.standing(false, keys...)
		q.Leave()
		time.Sleep(100 * ms)
		if _, latest := q.Outcome(); f.Join(keys, false) != q || latest != nil {
			t.Fatalf("a caller who came straight back got a new queue, or the outcome %v", latest)
		}
		if time.Sleep(time.Second); f.watches() != 2 {
			t.Fatalf("%d watches for a waiter", f.watches())
		}
		q.Leave()
		if time.Sleep(time.Second); f.watches() != 0 || f.Join(keys, false) == q {
			t.Fatalf("the queue is left, or %d watches", f.watches())
		}
	})
}

func TestQueueLastsAsLongAsItsLockButItsWatchDoesNot(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		keys := []string{"a"}
		q := f.standing(false, keys...)
		q.Granted(time.Now(), 12, errHeld)
		q.Leave()
		if time.Sleep(time.Minute); f.watches() != 0 || f.Join(keys, false) != q {
			t.Fatalf("the queue has gone, or %d watches are left", f.watches())
		}
		if f.await(q, time.Time{}); f.watches() != 0 {
			t.Fatal("a new wait starts with a watch")
		}
		q.Leave()
		time.Sleep(time.Minute)
		f.Released(q, keys, 13)
		if time.Sleep(time.Second); f.Join(keys, false) == q {
			t.Fatal("the queue is left")
		}
	})
}
