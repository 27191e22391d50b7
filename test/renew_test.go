package test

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

// outlive waits until the locks are past the deadlines that they have now, so that only a renewal can have kept them.
func outlive(t *testing.T, locks ...*etcdlock.Lock) {
	t.Helper()
	var last time.Time
	for _, lock := range locks {
		if until := lock.ValidUntil(); until.After(last) {
			last = until
		}
	}
	for _, lock := range locks {
		eventually(t, "the old deadline to pass", func() bool { return lock.Err() != nil || time.Now().After(last) })
		noError(t, lock.Err())
	}
}

func (r *rig) lockMany(n int) []*etcdlock.Lock {
	r.t.Helper()
	locks := make([]*etcdlock.Lock, n)
	noError(r.t, errors.Join(together(n, func(i int) (err error) {
		locks[i], err = r.Acquire(within(r.t, soon), fmt.Sprint("many/", i))
		return err
	})...))
	return locks
}

func TestManagedRenewalIsOneRoundTripAndNeverWritesTheRecord(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: 500 * time.Millisecond})
	lock := r.lock("x")
	// A keepalive and a read are both sent while no reply comes, so neither waits for the other.
	r.awaitEvents(etcdlock.EventRenewed, 1)
	r.link.LoseReplies()
	keepalives, reads := r.sent("keepalive"), r.sent("Read")
	eventually(t, "both requests", func() bool { return r.sent("keepalive") > keepalives && r.sent("Read") > reads })
	r.link.Heal()

	mostly(t, func() error { // Each period has the sweep's list, and then the next renewal.
		sent := func() [4]int {
			lists := r.sent("LeaseTimeToLive")
			eventually(t, "a sweep", func() bool { return r.sent("LeaseTimeToLive") > lists })
			return [4]int{r.sent("keepalive"), r.sent("Read"), r.sent("LeaseTimeToLive"), r.sent("Txn", "Nested", "LeaseGrant")}
		}
		if before, after := sent(), sent(); after != [4]int{before[0] + 1, before[1] + 1, before[2] + 1, before[3]} {
			return fmt.Errorf("keepalives, reads, lists and writes went from %v to %v", before, after)
		}
		return nil
	})
	record, err := r.Inspect(t.Context(), "x")
	noError(t, err)
	equal(t, "the grant", record.Grant, lock.Grant())
}

func TestCutOffHolderIsToldBeforeTheRivalsGrant(t *testing.T) {
	t.Parallel()
	for _, delay := range []time.Duration{0, 2 * time.Second} {
		t.Run(fmt.Sprint("replies ", delay, " late"), func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{})
			lock := r.lock("x")
			r.link.Delay(delay)
			r.awaitEvents(etcdlock.EventRenewed, 1)
			r.link.Cut()
			_, err := r.rival().Acquire(within(t, soon), "x")
			noError(t, err)
			isError(t, context.Cause(lock.Context()), etcdlock.ErrLost)
			isError(t, r.awaitEvents(etcdlock.EventRenewalFailed, 1)[0].Err, etcdlock.ErrUnavailable)

			r.link.Heal()
			isError(t, lock.Release(t.Context()), etcdlock.ErrLost)
			_, err = r.TryAcquire(t.Context(), "x")
			isError(t, err, etcdlock.ErrHeld)
		})
	}
}

func TestEverythingWorksWithRepliesTwoSecondsLate(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	_, err := r.Inspect(t.Context(), "x")
	isError(t, err, etcdlock.ErrNotHeld)
	r.link.Delay(2 * time.Second)
	lock, err := r.TryAcquire(t.Context(), "x")
	noError(t, err)
	outlive(t, lock)
	noError(t, lock.Release(t.Context()))
}

// Each renewal reads its lease's records, and those reads must not queue behind one another.
func TestThousandsOfLocksAreKeptWithRepliesTwoSecondsLate(t *testing.T) {
	r := newRig(t, etcdlock.Config{OnEvent: func(etcdlock.Event) {}})
	locks := r.lockMany(3000)
	r.link.Delay(2 * time.Second)
	defer r.link.Delay(0)
	until := time.Now().Add(20 * time.Second) // Only a renewal sent after a TTL of delays reaches this far.
	eventually(t, "every lock to be renewed or lost", func() bool {
		return !slices.ContainsFunc(locks, func(l *etcdlock.Lock) bool { return l.Err() == nil && l.ValidUntil().Before(until) })
	})
	equal(t, "the locks lost", r.Stats().Lost, 0)
}

func TestLockIsKeptWhileEtcdIsAwayForFourSeconds(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{}, nil)
	lock := r.lock("x")
	r.awaitEvents(etcdlock.EventRenewed, 1)
	before := lock.ValidUntil()
	r.cluster.StopMember(0)
	<-time.After(4 * time.Second) // The length of the fault.
	r.cluster.RestartMember(0)
	eventually(t, "a renewal", func() bool { return lock.Err() != nil || lock.ValidUntil().After(before) })
	noError(t, lock.Release(t.Context()))
}

func TestNoLockIsLostWhenOneOfThreeMembersIsSilent(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithMembers(3))
	var rigs []*rig
	var locks []*etcdlock.Lock
	for range 6 {
		r := newRigOn(t, cluster, etcdlock.Config{}, nil)
		rigs, locks = append(rigs, r), append(locks, r.lockMany(4)...)
	}
	for i, r := range rigs {
		r.awaitEvents(etcdlock.EventRenewed, 1)
		r.link.Cut(i % 3)
	}
	outlive(t, locks...)
	noError(t, errors.Join(together(len(locks), func(i int) error { return locks[i].Release(t.Context()) })...))
}

func TestAcquireSucceedsAndLocksAreKeptWhenTheLeaderDies(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t, etcdtest.WithMembers(3)), etcdlock.Config{}, nil)
	locks := r.lockMany(5)
	r.cluster.StopMember(r.cluster.Leader())
	next, err := r.Acquire(within(t, soon), "x")
	noError(t, err)
	outlive(t, append(locks, next)...)
}

func TestRenewalFindsALossThatASilentWatchMissed(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: 200 * time.Millisecond})
	noError(t, r.etcd.Watcher.Close())
	lock := r.lock("x")
	r.awaitEvents(etcdlock.EventRenewed, 2) // A failing watch is no loss.
	r.deleteRecord("x")
	awaitEnd(t, lock, etcdlock.ErrLost)
}

func TestCompactedWatchIsNoLossAndHidesNone(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL}, nil)
	compact := func() {
		for range 2 {
			resp, err := r.cluster.Client().Put(t.Context(), "other", "")
			noError(t, err)
			_, err = r.cluster.Client().Compact(t.Context(), resp.Header.Revision)
			noError(t, err)
		}
	}
	r.afterNextWrite(compact)
	kept := r.lock("x")
	eventually(t, "a watch and a read", func() bool { return r.sent("watching") >= 1 && r.sent("Read") >= 1 })
	r.afterNextWrite(func() { r.deleteRecord("y"); compact() })
	awaitEnd(t, r.lock("y"), etcdlock.ErrLost)
	noError(t, kept.Err())
	r.deleteRecord("x")
	awaitEnd(t, kept, etcdlock.ErrLost)
}

// A deposed leader still answers keepalives. Here the reads beside them are made to show a newer term.
func TestKeepaliveOfAFormerLeaderDoesNotCount(t *testing.T) {
	t.Parallel()
	var deposed atomic.Bool
	r := newRigOn(t, shared, etcdlock.Config{TTL: longTTL, RenewEvery: 100 * time.Millisecond}, onReply(func(_, reply any) {
		if deposed.Load() {
			headerOf(reply).RaftTerm++
		}
	}))
	lock := r.lock("x")
	deposed.Store(true)
	mentions(t, r.awaitEvents(etcdlock.EventRenewalFailed, 1)[0].Err, "former leader")
	validUntil := lock.ValidUntil()
	_, err := r.Renew(briefly(), lock.Grant())
	isError(t, err, context.DeadlineExceeded, etcdlock.ErrUnavailable)
	equal(t, "the lock's deadline", lock.ValidUntil(), validUntil)
	deposed.Store(false)
	eventually(t, "a renewal", func() bool { return lock.ValidUntil().After(validUntil) })
}

// Keepalives still reach etcd, but the holder would not hear of a forced release.
func TestDeadlineAdvancesOnlyWhileTheRecordIsRead(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 3 * time.Second})
	lock := r.lock("x")
	r.fail(reads(r.key("x")), errReset)
	awaitEnd(t, lock, etcdlock.ErrLost)
	mentions(t, lock.Err(), "no renewal succeeded")
}

func TestRemovalAmongManyRecordsOnALeaseIsFoundWithoutAWatch(t *testing.T) {
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: 500 * time.Millisecond})
	noError(t, r.etcd.Watcher.Close())
	locks := r.lockMany(300) // More than one request reads.
	for _, lock := range locks[:20] {
		r.deleteRecord(lock.Grant().Name)
	}
	for _, lock := range locks[:20] {
		awaitEnd(t, lock, etcdlock.ErrLost)
	}
	equal(t, "the locks held", r.Stats().Held, len(locks)-20)
}
