package test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

var errWork = errors.New("the work failed")

func TestDoHoldsTheLockUntilCancelledWorkReturns(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{RenewEvery: 100 * time.Millisecond})
	ctx, cancel := context.WithCancel(t.Context())
	err := r.Do(ctx, "x", func(ctx context.Context, _ etcdlock.Token) error {
		cancel()
		<-ctx.Done()
		r.awaitEvents(etcdlock.EventRenewed, len(r.reported(etcdlock.EventRenewed))+2)
		_, err := r.rival().TryAcquire(t.Context(), "x")
		isError(t, err, etcdlock.ErrHeld)
		return ctx.Err()
	})
	isError(t, err, context.Canceled)
	equal(t, "the lease after Do", r.leaseOf("x"), 0)
}

func TestDoReleasesOnAPanic(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	defer func() {
		err, _ := recover().(error)
		isError(t, err, errWork)
		equal(t, "the lease after Do", r.leaseOf("x"), 0)
	}()
	_ = r.Do(t.Context(), "x", func(context.Context, etcdlock.Token) error { panic(errWork) })
}

func TestDoSaysThatTheLockEndedUnderTheWork(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		result func(context.Context) error
		want   []error
	}{
		"nil":                 {func(context.Context) error { return nil }, []error{etcdlock.ErrLost}},
		"the context's error": {context.Context.Err, []error{etcdlock.ErrLost}},
		"the context's cause": {context.Cause, []error{etcdlock.ErrLost}},
		"an error of its own": {func(context.Context) error { return errWork }, []error{etcdlock.ErrLost, errWork}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, etcdlock.Config{})
			isError(t, r.Do(within(t, soon), "x", func(ctx context.Context, _ etcdlock.Token) error {
				r.deleteRecord("x")
				<-ctx.Done()
				isError(t, context.Cause(ctx), etcdlock.ErrLost)
				return c.result(ctx)
			}), c.want...)
		})
	}
	r := newRig(t, etcdlock.Config{})
	isError(t, r.Do(t.Context(), "x", func(context.Context, etcdlock.Token) error { return r.Close() }), etcdlock.ErrClosed)
	equal(t, "the lease after Do", r.leaseOf("x"), 0)
}

func TestDoReturnsTheWorksResultWhenOnlyTheReleaseFails(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	noError(t, r.Do(t.Context(), "x", func(context.Context, etcdlock.Token) error { r.link.Cut(); return nil }))
	isError(t, r.awaitEvents(etcdlock.EventReleased, 1)[0].Err, etcdlock.ErrUnavailable)
	r.link.Heal()
	r.awaitFree("x")
}

func TestDoReportsNoLossWhenTheLeaseEndsOnlyAfterTheWork(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 3 * time.Second})
	worked, result := make(chan struct{}), make(chan error)
	go func() {
		result <- r.Do(t.Context(), "x", func(context.Context, etcdlock.Token) error {
			r.link.Cut()
			close(worked)
			return nil
		})
	}()
	<-worked
	r.awaitFree("x")
	r.link.Heal()
	noError(t, <-result)
}

func TestInterruptedErrorTellsFinishedWorkFromWorkThatWasCutShort(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	interrupt := func(ctx context.Context, result func(context.Context) error) (*etcdlock.InterruptedError, error) {
		err := r.Do(ctx, "x", func(ctx context.Context, _ etcdlock.Token) error {
			r.put(r.key("x"), "by hand")
			await(t, "the work's context to end", ctx.Done())
			return result(ctx)
		})
		r.deleteRecord("x")
		interrupted, ok := errors.AsType[*etcdlock.InterruptedError](err)
		equal(t, "the error's being an InterruptedError", ok, true)
		isError(t, interrupted.Cause, etcdlock.ErrLost)
		return interrupted, err
	}

	finished, err := interrupt(t.Context(), func(context.Context) error { return nil })
	noError(t, finished.Work)
	mentions(t, err, `"x"`)

	stale := &etcdlock.StaleError{Token: 1, Largest: 2}
	cutShort, err := interrupt(t.Context(), func(ctx context.Context) error { return errors.Join(errWork, stale, ctx.Err()) })
	isError(t, err, etcdlock.ErrLost, errWork, etcdlock.ErrStale)
	isError(t, cutShort.Work, errWork, etcdlock.ErrStale, context.Canceled)
	found, _ := errors.AsType[*etcdlock.StaleError](err)
	equal(t, "the work's own error", found, stale)
	mentions(t, err, errWork.Error())

	ctx, cancel := context.WithCancel(t.Context())
	_, err = interrupt(ctx, func(ctx context.Context) error { cancel(); return ctx.Err() })
	isError(t, err, etcdlock.ErrLost, context.Canceled)

	equal(t, "the error of work that kept its lock", r.Do(t.Context(), "x", func(context.Context, etcdlock.Token) error {
		return errWork
	}), errWork)
}

func TestWorksContextHasEndedWhenCloseReturns(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{})
		j := r.begin(take)
		done := j.ctx.Done()
		noError(t, r.Close())
		equal(t, "the context's having ended", closed(done), true)
		isError(t, context.Cause(j.ctx), etcdlock.ErrClosed)
		equal(t, "the record's being there while the work runs", r.holds(j.Name, j.Token), true)
	})
}

func TestDoReturnsSoonAfterItsDeadlineWhileEtcdIsSilent(t *testing.T) {
	t.Parallel()
	for _, silentAt := range []string{"the grant", "the release"} {
		t.Run(silentAt, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: time.Second})
			r.warm()
			promptly(t, 2*time.Second, func() time.Duration {
				if silentAt == "the grant" {
					r.link.Cut()
				}
				began := time.Now()
				err := r.Do(within(t, time.Second), "x", func(ctx context.Context, _ etcdlock.Token) error {
					r.link.Cut()
					<-ctx.Done()
					return ctx.Err()
				})
				took := time.Since(began)
				equal(t, "the error's being the deadline's", errors.Is(err, context.DeadlineExceeded), true)
				r.link.Heal()
				r.awaitEmpty() // The release has gone on behind it.
				return took
			})
		})
	}
}

func TestLockContextEndsWithTheLockAlone(t *testing.T) {
	t.Parallel()
	type key string
	for name, take := range map[string]way{"Do": ways["Do"], "DoAll": ways["DoAll"], "DoAny": ways["DoAny"]} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL})
			ctx, cancel := context.WithTimeout(context.WithValue(t.Context(), key("caller's"), 1), time.Hour)
			defer cancel()
			isError(t, take(ctx, r.Client, func(ctx context.Context, g etcdlock.Grant) error {
				cancel()
				await(t, "the work's context to end", ctx.Done())
				held := etcdlock.LockContext(context.WithValue(ctx, key("work's"), 2))
				child, stop := context.WithCancel(etcdlock.LockContext(held))
				defer stop()
				_, bounded := held.Deadline()
				equal(t, "its having a deadline", bounded, false)
				equal(t, "its values", fmt.Sprint(held.Value(key("caller's")), held.Value(key("work's"))), "1 2")
				noError(t, errors.Join(held.Err(), context.Cause(held), child.Err()))

				r.deleteRecord(g.Name)
				await(t, "the lock's context to end", child.Done())
				isError(t, context.Cause(held), etcdlock.ErrLost)
				isError(t, context.Cause(child), etcdlock.ErrLost)
				return nil
			}), etcdlock.ErrLost)
		})
	}
}

func TestLockContextIsOfTheInnermostWorkAndLeavesOtherContextsAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	equal(t, "that of a plain context", etcdlock.LockContext(t.Context()), t.Context())
	noError(t, r.Do(t.Context(), "outer", func(outer context.Context, _ etcdlock.Token) error {
		var inner context.Context
		noError(t, r.Do(outer, "inner", func(ctx context.Context, _ etcdlock.Token) error {
			inner = etcdlock.LockContext(ctx)
			return nil
		}))
		isError(t, context.Cause(inner), etcdlock.ErrReleased)
		lock, err := r.TryAcquire(outer, "by hand")
		noError(t, err)
		equal(t, "that of a Lock's context", etcdlock.LockContext(lock.Context()), lock.Context())
		return etcdlock.LockContext(outer).Err()
	}))
}
