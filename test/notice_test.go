package test

// How soon holders and waiters hear of a change, and what that costs etcd.

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func (r *rig) sentWatches() []*pb.WatchCreateRequest {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.watches)
}

func TestHolderIsToldOfARemovalWithin250ms(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		for _, watched := range []bool{false, true} {
			promptly(t, notice, func() time.Duration {
				r := newRig(t, etcdlock.Config{TTL: longTTL})
				j := r.begin(take)
				if watched {
					eventually(t, "every watch", func() bool { return r.sent("watching") > len(r.stored()) })
				}
				r.deleteRecord(j.Name)
				removed := time.Now()
				await(t, "the work's context to end", j.ctx.Done())
				took := time.Since(removed)
				isError(t, j.finish(), etcdlock.ErrLost)
				return took
			})
		}
	})
}

// The test asks the moment the deadline has passed, as a process that wakes from a pause may, before any timer has fired.
func TestErrAndTheWorksContextAreRightAtTheDeadline(t *testing.T) {
	t.Parallel()
	for name, ended := range map[string]func(*etcdlock.Lock, *job) bool{
		"Lock.Err":     func(l *etcdlock.Lock, _ *job) bool { return l.Err() != nil },
		"Context.Err":  func(_ *etcdlock.Lock, j *job) bool { return j.ctx.Err() != nil },
		"Context.Done": func(_ *etcdlock.Lock, j *job) bool { return closed(j.ctx.Done()) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: 3 * time.Second})
			locks, j := r.lockMany(4), r.begin(byDo("x"))
			lock := locks[slices.IndexFunc(locks, func(l *etcdlock.Lock) bool { return r.leaseOf(l.Grant().Name) == r.leaseOf("x") })]
			r.dropKeepalives.Store(true)
			var deadline time.Time
			for !deadline.Equal(lock.ValidUntil()) {
				deadline = lock.ValidUntil()
				<-time.After(time.Until(deadline) - 30*time.Millisecond)
			}
			for time.Now().Before(deadline) { // A timer would be as late as the Client's own.
			}
			equal(t, "its having ended", ended(lock, j), true)
		})
	}
}

func TestValidityIsNineTenthsOfATTLFromWhenTheRenewalWasSent(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock := r.lock("x")
	_, err := lock.Detach()
	noError(t, err)
	var sent atomic.Pointer[time.Time]
	r.intercept(func(_ context.Context, request string, _ any) error {
		if request == "Read" {
			sent.CompareAndSwap(nil, new(time.Now()))
		}
		return nil
	})
	began := time.Now()
	validUntil, err := r.Renew(t.Context(), lock.Grant())
	noError(t, err)
	if from := validUntil.Add(-longTTL * 9 / 10); from.Before(began) || from.After(*sent.Load()) {
		t.Fatalf("it is counted from %v after the call began, whose first request went after %v", from.Sub(began), sent.Load().Sub(began))
	}
}

// A waiter that watches reads at most once a second, so only its watch can wake it in time. The test is not parallel,
// so that the time is the waiter's own.
func TestWaiterWakesWithin250msOfARelease(t *testing.T) {
	for name, c := range map[string]struct {
		take  way
		names int
		held  []string // of which the last is released
	}{
		"Acquire":                  {byHand("x"), 1, []string{"x"}},
		"DoAll":                    {byDoAll("x", "y", "z"), 3, []string{"y"}},
		"DoAny for its first name": {byDoAny("x", "y", "z"), 3, []string{"y", "z", "x"}},
		"DoAny for its last name":  {byDoAny("x", "y", "z"), 3, []string{"x", "y", "z"}},
		"Do behind a lock that its own Client loses": {byDo("x"), 1, nil},
	} {
		t.Run(name, func(t *testing.T) {
			promptly(t, notice, func() time.Duration {
				r := newRig(t, etcdlock.Config{TTL: longTTL})
				r.warm()
				freed := "x"
				for _, name := range c.held {
					r.put(r.key(name), "rival")
					freed = name
				}
				if c.held == nil {
					r.begin(c.take)
				}
				var granted time.Time
				result := later(func() error {
					return c.take(within(t, soon), r.Client, func(context.Context, etcdlock.Grant) error {
						granted = time.Now()
						return nil
					})
				})
				eventually(t, "its watches", func() bool { return r.sent("watching") > c.names && r.Stats().Waiting > 0 })
				r.deleteRecord(freed)
				deleted := time.Now()
				noError(t, result())
				return granted.Sub(deleted)
			})
		})
	}
}

// A busy machine can make the hold outlast the 20 ms, and the waiter then rightly asks etcd.
func TestWaiterBehindItsOwnClientAsksEtcdNothingFor20msAndNeedsNoWatch(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	noError(t, r.etcd.Watcher.Close())
	for range attempts {
		j, began := r.begin(byDo("x")), time.Now()
		r.intercept(func(_ context.Context, request string, _ any) error {
			if after := time.Since(began); request == "Read" && after < 20*time.Millisecond {
				t.Errorf("it read after %v", after)
			}
			return nil
		})
		next := later(func() error { return r.Do(within(t, soon), "x", nothing) })
		eventually(t, "it to wait", func() bool { return r.Stats().Waiting > 0 })
		noError(t, errors.Join(j.finish(), next()))
	}
}

func TestClientWithFewLocksHearsOnlyOfItsOwnNames(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.put(r.key("awaited"), "rival")
	lock := r.lock("held")
	r.acquireLater(t.Context(), "awaited")
	r.follow(t.Context(), "observed").sees(etcdlock.Grant{Name: "observed"})
	eventually(t, "three watches, and the one that keeps their stream", func() bool { return r.sent("watching") >= 4 })
	for _, name := range []string{"held", "awaited", "observed"} {
		r.put(r.key(neighbourOf(name)), "rival")
		r.put(r.key(name)+"/child", "rival")
	}
	r.deleteRecord("held")
	awaitEnd(t, lock, etcdlock.ErrLost)
	equal(t, "the messages with events", r.sent("news"), 1)
}

func TestWatchesEndWithTheirLocksWaitsAndObservers(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	kept, released := r.lock("kept"), r.lock("released")
	f := r.follow(t.Context(), "observed")
	f.sees(etcdlock.Grant{Name: "observed"})
	r.put(r.key("awaited"), "rival")
	ctx, giveUp := context.WithCancel(t.Context())
	r.acquireLater(ctx, "awaited")
	eventually(t, "four watches, and the one that keeps their stream", func() bool { return r.sent("watching") >= 5 })
	noError(t, released.Release(t.Context()))
	f.stop()
	giveUp()
	eventually(t, "three watches to be cancelled", func() bool { return r.sent("unwatched") >= 3 })
	r.deleteRecord("kept")
	awaitEnd(t, kept, etcdlock.ErrLost)
}

func TestManyLocksShareAWatchAndAreStillTold(t *testing.T) {
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	locks := r.lockMany(200)
	eventually(t, "a watch on a range", func() bool {
		return slices.ContainsFunc(r.sentWatches(), func(w *pb.WatchCreateRequest) bool { return len(w.RangeEnd) > 0 })
	})
	names := numbered("", 200)
	for _, shard := range []int{0, etcdlock.Shards - 1} { // The two ends of the range.
		name := names[slices.IndexFunc(names, func(name string) bool { return etcdlock.Shard(name) == shard })]
		lock := r.lock(name)
		r.deleteRecord(name)
		awaitEnd(t, lock, etcdlock.ErrLost)
	}
	equal(t, "the locks held", r.Stats().Held, len(locks))
	if n := len(r.sentWatches()); n > 130 {
		t.Fatalf("%d watches", n)
	}
}

func TestReconnectMakesEtcdReadNoOldHistory(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL}, nil)
	lock := r.lock("x")
	eventually(t, "both watches", func() bool { return r.sent("watching") >= 2 })
	var old int64
	for range 20 {
		old = r.put("another user's", "")
	}
	progress := r.sent("progress")
	eventually(t, "a progress report that was asked for since", func() bool { return r.sent("progress") >= progress+2 })
	watches := r.sent("watching")
	r.cluster.RestartMember(0)
	eventually(t, "the watches to be back", func() bool { return r.sent("watching") >= watches+2 })
	for _, w := range r.sentWatches() {
		if w.StartRevision != 0 && w.StartRevision < old {
			t.Fatalf("a watch from revision %d, when etcd had been at %d for a second", w.StartRevision, old)
		}
	}
	r.deleteRecord("x")
	awaitEnd(t, lock, etcdlock.ErrLost)
}

func TestWatchIsTriedAgainAtShortPausesThroughALossOfQuorum(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithMembers(2), etcdtest.WithConfig(func(cfg *embed.Config) { cfg.TickMs, cfg.ElectionMs = 30, 300 }))
	r := newRigOn(t, cluster, etcdlock.Config{TTL: longTTL}, nil)
	lock := r.lock("x")
	r.awaitWatch()
	cluster.StopMember(1)
	nextTry := func() {
		n := r.sent("Watch")
		eventually(t, "another stream", func() bool { return r.sent("Watch") > n })
	}
	for range 9 { // Pauses that went on doubling would be over a second by now.
		nextTry()
	}
	promptly(t, 700*time.Millisecond, func() time.Duration {
		began := time.Now()
		nextTry()
		return time.Since(began)
	})
	cluster.RestartMember(1)
	eventually(t, "a quorum to remove the record", func() bool {
		_, err := cluster.Client().Delete(within(t, time.Second), r.key("x"))
		return err == nil
	})
	awaitEnd(t, lock, etcdlock.ErrLost)
}

// The etcd client opens watches one round trip at a time. The test is not parallel, since its bursts would starve others.
func TestHolderOfManyNewLocksIsToldOfARemovalWithin250ms(t *testing.T) {
	for _, n := range []int{1, 100, 300} {
		promptly(t, notice, func() time.Duration {
			r := newRig(t, etcdlock.Config{TTL: longTTL})
			r.link.Delay(10 * time.Millisecond)
			names, locks := numbered("n", n), make([]*etcdlock.Lock, n)
			for _, err := range together(n, func(i int) (err error) {
				locks[i], err = r.TryAcquire(t.Context(), names[i])
				return err
			}) {
				noError(t, err)
			}
			last := r.lock("last")
			r.deleteRecord("last")
			removed := time.Now()
			await(t, "the lock to end", last.Context().Done())
			took := time.Since(removed)
			noError(t, r.Close())
			t.Logf("%d locks: %v", n, took)
			return took
		})
	}
}
