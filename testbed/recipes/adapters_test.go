package recipes

import (
	"context"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

func TestAnyProcessRenewsOrUnlocksAnExpiringLockForItsOwnerAlone(t *testing.T) {
	t.Parallel()
	first, other := host(t), host(t)
	grant, err := tryLock(t.Context(), first, "order", "alice", time.Hour)
	must(t, err)
	must(t, first.Close())
	_, err = tryLock(t.Context(), other, "order", "bob", time.Hour)
	isError(t, err, etcdlock.ErrHeld)
	isError(t, unlock(t.Context(), other, "order", "bob"), etcdlock.ErrLost)
	validUntil, err := other.Renew(t.Context(), grant)
	must(t, err)
	equal(t, "the renewal is by the lock's own TTL", time.Until(validUntil) > 50*time.Minute, true)
	must(t, unlock(t.Context(), other, "order", "alice"))
	isError(t, unlock(t.Context(), other, "order", "alice"), etcdlock.ErrNotHeld)

	next, err := tryLock(t.Context(), other, "order", "bob", time.Hour)
	must(t, err)
	isError(t, other.Release(t.Context(), grant), etcdlock.ErrLost)
	must(t, host(t).Release(t.Context(), next))
}

func TestAnExpiringLockEndsAfterItsTTLThoughItsProcessLives(t *testing.T) {
	t.Parallel()
	const ttl = 3 * time.Second
	locks, began := host(t), time.Now()
	grant, err := tryLock(t.Context(), locks, "order", "alice", ttl)
	must(t, err)
	startVisit(t, func(ctx context.Context, work workFunc) error { return locks.Do(ctx, "order", work) }).enters()
	equal(t, "it lasted its TTL", time.Since(began) >= ttl, true)
	_, err = locks.Renew(t.Context(), grant)
	isError(t, err, etcdlock.ErrLost)
}

// visit runs work between Lock and Unlock.
func (l *locker) visit(t *testing.T) *visit {
	return startVisit(t, func(ctx context.Context, work workFunc) error {
		if err := l.Lock(ctx, "job"); err != nil {
			return err
		}
		_ = work(ctx, 0) // It fails only when the test is over.
		return l.Unlock(ctx, "job")
	})
}

func TestUnlockAfterALossDoesNotFreeTheNextHoldersLock(t *testing.T) {
	t.Parallel()
	here, elsewhere := &locker{locks: host(t)}, &locker{locks: host(t)}
	must(t, here.Lock(t.Context(), "job"))
	takeAway(t, "job")
	next := here.visit(t).waits()
	isError(t, here.Unlock(t.Context(), "job"), etcdlock.ErrLost)
	next.enters()
	rival := elsewhere.visit(t).waits()
	next.leaves()
	rival.enters().leaves()
}

func TestLockThatFailsOrIsStillWaitingHoldsNothing(t *testing.T) {
	t.Parallel()
	here, elsewhere := &locker{locks: host(t)}, &locker{locks: host(t)}
	isError(t, here.Unlock(t.Context(), "job"), etcdlock.ErrNotHeld)
	holder := elsewhere.visit(t).enters()
	for _, l := range []*locker{here, elsewhere} {
		ctx, cancel := context.WithTimeout(t.Context(), aWhile)
		isError(t, l.Lock(ctx, "job"), context.DeadlineExceeded)
		cancel()
	}
	waiter := here.visit(t).waits()
	isError(t, here.Unlock(t.Context(), "job"), etcdlock.ErrNotHeld)
	holder.leaves()
	waiter.enters().leaves()
}
