package test

import (
	"context"
	"errors"
	"iter"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock"
)

// A follower reads from Observe only when it is asked to.
type follower struct {
	t    *testing.T
	next func() (etcdlock.Grant, error, bool)
	stop func()
}

func (r *rig) follow(ctx context.Context, name string) follower {
	next, stop := iter.Pull2(r.Observe(ctx, name))
	r.t.Cleanup(stop)
	return follower{r.t, next, stop}
}

func (f follower) sees(want etcdlock.Grant) {
	f.t.Helper()
	got, err, _ := f.next()
	noError(f.t, err)
	equal(f.t, "the holder", got, want)
}

func (f follower) fails(want ...error) {
	f.t.Helper()
	_, err, _ := f.next()
	isError(f.t, err, want...)
}

func (f follower) endsWith(want error) {
	f.t.Helper()
	f.fails(want)
	_, _, more := f.next()
	equal(f.t, "there being more after the error", more, false)
}

func TestObserveYieldsTheHolderNowAndThenEachChangeOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	rival, free := r.rival(), etcdlock.Grant{Name: "x"}
	f := r.follow(within(t, soon), "x")
	f.sees(free)
	first := rival.lock("x")
	f.sees(first.Grant())
	r.follow(within(t, soon), "x").sees(first.Grant())

	noError(t, first.Release(t.Context()))
	f.sees(free)
	f.sees(rival.lock("x").Grant())
	shared.ExpireLease(r.key("x"))
	f.sees(free)
	equal(t, "the writes and leases of an observer", r.sent("Txn", "Nested", "LeaseGrant"), 0)
}

// A gap in the watch makes an observer read, though nothing has changed.
func TestObserveYieldsNothingForAReadThatFindsTheSameHolder(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	noError(t, r.etcd.Watcher.Close())
	var yielded atomic.Int32
	go func() {
		for range r.Observe(t.Context(), "x") {
			yielded.Add(1)
		}
	}()
	eventually(t, "three reads", func() bool {
		r.put(r.key("another"), "")
		return r.sent("Read") >= 3 && yielded.Load() > 0
	})
	equal(t, "the holders yielded", yielded.Load(), 1)
}

// It is not parallel, so that the time is the observer's own.
func TestObserveShowsAChangeWithin250ms(t *testing.T) {
	r := newRig(t, etcdlock.Config{})
	f := r.follow(within(t, soon), "x")
	f.sees(etcdlock.Grant{Name: "x"})
	r.awaitWatch()
	change := func() {
		f.sees(etcdlock.Grant{Name: "x", Holder: "a", Token: etcdlock.Token(r.put(r.key("x"), "a"))})
	}
	change()
	promptly(t, notice, func() time.Duration {
		began := time.Now()
		change()
		return time.Since(began)
	})
}

func TestObserveCatchesUpWhenItsWatchIsSilent(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	noError(t, r.etcd.Watcher.Close())
	f := r.follow(within(t, soon), "x")
	f.sees(etcdlock.Grant{Name: "x"})
	f.sees(r.rival().lock("x").Grant())
}

func TestSlowObserverSkipsToThePresentAndHoldsNothingUp(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	f := r.follow(within(t, soon), "x")
	f.sees(etcdlock.Grant{Name: "x"})
	r.awaitWatch()
	for range 50 {
		r.put(r.key("x"), "skipped")
	}
	r.deleteRecord("x")
	lock := r.lock("x") // Its news comes on the same watch as the observer's.
	last := r.put(r.key("x"), "last")
	awaitEnd(t, lock, etcdlock.ErrLost)
	f.sees(etcdlock.Grant{Name: "x", Holder: "last", Token: etcdlock.Token(last)})
	noError(t, r.Close())
	f.endsWith(etcdlock.ErrClosed)
}

func TestObserverOfAHotLockNeverGoesBackAndReadsSeldom(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	rival := r.rival()
	ctx, stop := context.WithCancel(t.Context())
	churn := later(func() (err error) {
		for err == nil {
			err = rival.Do(ctx, "x", func(context.Context, etcdlock.Token) error { <-time.After(time.Millisecond); return nil })
		}
		return err
	})
	var last etcdlock.Token
	seen, began := 0, time.Now()
	for g, err := range r.Observe(within(t, soon), "x") {
		if noError(t, err); g.Token == 0 {
			continue
		}
		equal(t, "a token's being larger than the last", g.Token > last, true)
		if last, seen = g.Token, seen+1; seen == 15 {
			break
		}
	}
	if reads, most := r.sent("Read"), 1+int(time.Since(began)/(20*time.Millisecond)); reads > most {
		t.Fatalf("%d reads; want at most %d", reads, most)
	}
	stop()
	equal(t, "the holder's being cancelled", errors.Is(churn(), context.Canceled), true)
}

func TestObserveYieldsEachOutageOnceAndThenTheHolder(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	holder := etcdlock.Grant{Name: "x", Holder: "a", Token: etcdlock.Token(r.put(r.key("x"), "a"))}
	f := r.follow(within(t, 2*soon), "x")
	f.sees(holder)
	r.link.Cut()
	f.fails(etcdlock.ErrUnavailable)
	defer time.AfterFunc(7*time.Second, func() { r.link.Heal() }).Stop() // Long enough for another read to give up.
	f.sees(holder)
	r.link.Cut()
	f.fails(etcdlock.ErrUnavailable)
}

func TestObserveEndsWithAnyOtherError(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	f := r.follow(ctx, "x")
	f.sees(etcdlock.Grant{Name: "x"})
	cancel()
	f.endsWith(context.Canceled)

	f = r.follow(within(t, soon), "x")
	f.sees(etcdlock.Grant{Name: "x"})
	open := r.block("Read")
	r.follow(briefly(), "x").endsWith(context.DeadlineExceeded) // Its caller's deadline is no outage.
	open()
	r.intercept(func(context.Context, string, any) error { return rpctypes.ErrGRPCPermissionDenied })
	f.endsWith(rpctypes.ErrPermissionDenied)
}
