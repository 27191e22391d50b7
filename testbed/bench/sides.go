package main

import (
	"context"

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

// A locker waits for a lock, and returns its release.
type locker func(ctx context.Context, name string) (release step, err error)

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

// newLocker has each side's way to lock on a client.
var newLocker = map[side]func(*client, context.Context) (locker, error){ours: (*client).useClient, mutex: (*client).newSession}

func (c *client) useClient(context.Context) (locker, error) { return c.lock, nil }

// newSession returns a locker for Mutex. Its callers share a key for each name, and so do not exclude each other.
func (c *client) newSession(ctx context.Context) (locker, error) {
	lease, err := c.etcd.Grant(ctx, 60) // NewSession's default, but with a context that ends
	if err != nil {
		return nil, err
	}
	session, err := concurrency.NewSession(c.etcd, concurrency.WithLease(lease.ID))
	return func(ctx context.Context, name string) (step, error) {
		m := concurrency.NewMutex(session, "/mutex/"+name)
		return m.Unlock, m.Lock(ctx)
	}, err
}

func (c *client) lock(ctx context.Context, name string) (step, error) {
	l, err := c.locks.Acquire(ctx, name)
	if err != nil {
		return nil, err
	}
	return l.Release, nil
}
