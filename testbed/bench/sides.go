package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdlock/etcdlock"
)

// A side is one of the implementations that are compared.
type side string

const (
	ours  side = "etcdlock"
	mutex side = "Mutex"
	bare  side = "bare" // batched transactions, with no library
)

// step is one call, or one series of calls, to be timed.
type step func(context.Context) error

// A locker takes a lock and returns its release. Unless told to wait, it may fail with etcdlock.ErrHeld.
type locker func(ctx context.Context, name string, wait bool) (release step, err error)

// A client is one side's user of etcd, on a connection of its own.
type client struct {
	etcd  *clientv3.Client
	locks *etcdlock.Client // on our side only
}

func connect(cfg clientv3.Config, s side) (*client, error) {
	etcd, err := clientv3.New(cfg)
	if err != nil {
		return nil, err
	}
	c := &client{etcd: etcd}
	if s == ours {
		if c.locks, err = etcdlock.New(etcd, etcdlock.Config{}); err != nil {
			etcd.Close()
			return nil, err
		}
	}
	return c, nil
}

// close ends the client's watches and keepalives. Its leases are left to env.tidy.
func (c *client) close() {
	if c.locks != nil {
		c.locks.Close()
	}
	c.etcd.Close()
}

// newLocker has each side's way to make a contender.
var newLocker = map[side]func(*client, context.Context) (locker, error){ours: (*client).shareClient, mutex: (*client).newSession}

// shareClient makes a contender for our side, where all contenders share the one Client.
func (c *client) shareClient(context.Context) (locker, error) { return c.lock, nil }

// newSession makes a contender for Mutex. Two users of one session would share a key, and not exclude each other.
func (c *client) newSession(ctx context.Context) (locker, error) {
	lease, err := c.etcd.Grant(ctx, 60) // NewSession's default, but with a context that ends
	if err != nil {
		return nil, err
	}
	session, err := concurrency.NewSession(c.etcd, concurrency.WithLease(lease.ID))
	return func(ctx context.Context, name string, wait bool) (step, error) {
		m := concurrency.NewMutex(session, "/mutex/"+name)
		if wait {
			return m.Unlock, m.Lock(ctx)
		}
		err := m.TryLock(ctx)
		if errors.Is(err, concurrency.ErrLocked) {
			err = etcdlock.ErrHeld
		}
		return m.Unlock, err
	}, err
}

func (c *client) lock(ctx context.Context, name string, wait bool) (step, error) {
	acquire := c.locks.TryAcquire
	if wait {
		acquire = c.locks.Acquire
	}
	l, err := acquire(ctx, name)
	if err != nil {
		return nil, err
	}
	return l.Release, nil
}

func (lock locker) cycle(ctx context.Context, name string) error {
	release, err := lock(ctx, name, true)
	if err != nil {
		return err
	}
	return release(ctx)
}

// A contender does whole jobs: with DoAll and DoAny on our side, and on the others as a user of single locks would.
type contender struct {
	lock  locker
	locks *etcdlock.Client // on our side only
}

// withAll runs work under all the names. Nested locks are taken in sorted order, so that they cannot deadlock.
func (c contender) withAll(ctx context.Context, names []string, work func() error) (err error) {
	if c.locks != nil {
		return c.locks.DoAll(ctx, names, func(context.Context, etcdlock.Token) error { return work() })
	}
	for _, name := range slices.Sorted(slices.Values(names)) {
		release, failure := c.lock(ctx, name, true)
		if failure != nil {
			return failure
		}
		defer func() { err = errors.Join(err, release(ctx)) }()
	}
	return work()
}

// slotPoll is how long a user of single locks sleeps when it has found every slot taken.
const slotPoll = 10 * time.Millisecond

// withAny runs work under one of the names.
func (c contender) withAny(ctx context.Context, names []string, work func(name string) error) error {
	if c.locks != nil {
		return c.locks.DoAny(ctx, names, func(_ context.Context, g etcdlock.Grant) error { return work(g.Name) })
	}
	for {
		for _, i := range rand.Perm(len(names)) {
			release, err := c.lock(ctx, names[i], false)
			if err == nil {
				return errors.Join(work(names[i]), release(ctx))
			} else if !errors.Is(err, etcdlock.ErrHeld) {
				return err
			}
		}
		if err := sleep(ctx, slotPoll); err != nil {
			return err
		}
	}
}
