package test

// Every promise holds for each way to take a lock. This file lets one test try them all.

import (
	"context"
	"errors"
	"iter"
	"sync"
	"testing"

	"github.com/etcdlock/etcdlock"
)

type work = func(context.Context, etcdlock.Grant) error

// A way waits for a lock, runs work under it, and releases it.
type way func(ctx context.Context, c *etcdlock.Client, w work, opts ...etcdlock.Option) error

// ways want "x", or "x" and "y", or either.
var ways = map[string]way{"Acquire": byHand("x"), "Do": byDo("x"), "DoAll": byDoAll("y", "x"), "DoAny": byDoAny("x", "y")}

func eachWay(t *testing.T, test func(*testing.T, way)) {
	for name, take := range ways {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, take)
		})
	}
}

func byHand(name string) way {
	return func(ctx context.Context, c *etcdlock.Client, w work, opts ...etcdlock.Option) error {
		lock, err := c.Acquire(ctx, name, opts...)
		if err != nil {
			return err
		}
		err = w(lock.Context(), lock.Grant())
		return errors.Join(err, lock.Release(context.WithoutCancel(ctx)))
	}
}

func byDo(name string) way {
	return func(ctx context.Context, c *etcdlock.Client, w work, opts ...etcdlock.Option) error {
		return c.Do(ctx, name, named(name, w), opts...)
	}
}

// byDoAll gives work the first name.
func byDoAll(names ...string) way {
	return func(ctx context.Context, c *etcdlock.Client, w work, opts ...etcdlock.Option) error {
		return c.DoAll(ctx, names, named(names[0], w), opts...)
	}
}

func byDoAny(names ...string) way {
	return func(ctx context.Context, c *etcdlock.Client, w work, opts ...etcdlock.Option) error {
		return c.DoAny(ctx, names, w, opts...)
	}
}

func named(name string, w work) func(context.Context, etcdlock.Token) error {
	return func(ctx context.Context, token etcdlock.Token) error {
		return w(ctx, etcdlock.Grant{Name: name, Token: token})
	}
}

func noWork(context.Context, etcdlock.Grant) error  { return nil }
func nothing(context.Context, etcdlock.Token) error { return nil }

// A job is work that goes on until the test finishes it.
type job struct {
	etcdlock.Grant
	ctx    context.Context
	finish func() error // lets the work return nil, and returns the call's result
}

// begin returns once the work is running.
func (r *rig) begin(take way, opts ...etcdlock.Option) *job {
	r.t.Helper()
	j, began, finish := &job{}, make(chan struct{}), make(chan struct{})
	begin := sync.OnceFunc(func() { close(began) })
	result := later(func() error {
		defer begin()
		return take(r.t.Context(), r.Client, func(ctx context.Context, g etcdlock.Grant) error {
			j.ctx, j.Grant = ctx, g
			begin()
			<-finish
			return nil
		}, opts...)
	})
	j.finish = sync.OnceValue(func() error { close(finish); return result() })
	r.t.Cleanup(func() { _ = j.finish() })
	if await(r.t, "the work to begin", began); j.ctx == nil {
		r.t.Fatal(result())
	}
	return j
}

// refusedBy returns the grant that a refusal names.
func refusedBy(t *testing.T, err error) etcdlock.Grant {
	t.Helper()
	isError(t, err, etcdlock.ErrHeld)
	held, _ := errors.AsType[*etcdlock.HeldError](err)
	return etcdlock.Grant{Name: held.Name, Holder: held.Holder, Token: held.Token}
}

func lastError(grants iter.Seq2[etcdlock.Grant, error]) (last error) {
	for _, err := range grants {
		last = err
	}
	return last
}
