package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"golang.org/x/sync/semaphore"

	"github.com/etcdlock/etcdlock"
)

// A way is how a process takes its locks.
type way string

const (
	byAcquire way = "acquire"
	byDo      way = "do"
	byMutex   way = "mutex" // on one session
)

const (
	defaultTTL   = 10 * time.Second // the library's
	manyPrefix   = "many/"          // of takeMany's names
	setUpCallers = 64
)

func ttlOf(cfg etcdlock.Config) time.Duration { return cmp.Or(cfg.TTL, defaultTTL) }

// A held lock, whichever way it was taken. A loss matches etcdlock.ErrLost.
type held struct {
	err     func() error
	release step
	lock    *etcdlock.Lock // if it was taken by Acquire
}

// A node stands for one process: it has a connection of its own, and on it one Client or one session.
type node struct {
	etcd  *clientv3.Client
	way   way
	cfg   etcdlock.Config
	locks *etcdlock.Client // nil for Mutex
	calls sync.WaitGroup   // of the fleet's load

	sessionMu *semaphore.Weighted
	session   *concurrency.Session
}

// newNode returns once it is connected. Of cfg, Mutex uses the TTL.
func newNode(ctx context.Context, conn clientv3.Config, w way, cfg etcdlock.Config) (*node, error) {
	etcd, err := clientv3.New(conn)
	if err != nil {
		return nil, err
	}
	n := &node{etcd: etcd, way: w, cfg: cfg, sessionMu: semaphore.NewWeighted(1)}
	if _, err = etcd.Get(ctx, "/"); err == nil && w != byMutex {
		n.locks, err = etcdlock.New(etcd, cfg)
	}
	if err != nil {
		etcd.Close()
		return nil, err
	}
	return n, nil
}

// close drops the connection first, so that nothing waits for an etcd that has collapsed.
func (n *node) close() {
	n.etcd.Close()
	if n.locks != nil {
		n.locks.Close()
	}
}

// exit closes the node as a program that ends in good order would.
func (n *node) exit() {
	if n.locks != nil {
		n.locks.Close()
	}
	n.etcd.Close()
}

// take waits for a lock. ctx should last for as long as the lock is held. Mutex ignores the options.
func (n *node) take(ctx context.Context, name string, opts ...etcdlock.Option) (held, error) {
	switch n.way {
	case byDo:
		return n.takeByDo(ctx, name, opts)
	case byMutex:
		return n.takeMutex(ctx, name)
	}
	l, err := n.locks.Acquire(ctx, name, opts...)
	if err != nil {
		return held{}, err
	}
	return held{l.Err, l.Release, l}, nil
}

// takeDetached takes a lock and detaches it. Only the release of such a grant can show that it was lost.
func (n *node) takeDetached(ctx context.Context, name string, opts ...etcdlock.Option) (held, error) {
	l, err := n.locks.Acquire(ctx, name, opts...)
	if err != nil {
		return held{}, err
	}
	if _, err := l.Detach(); err != nil {
		return held{}, errors.Join(err, l.Release(ctx))
	}
	return held{
		err:     func() error { return nil },
		release: func(ctx context.Context) error { return n.locks.Release(ctx, l.Grant()) },
	}, nil
}

func (n *node) takeByDo(ctx context.Context, name string, opts []etcdlock.Option) (held, error) {
	granted, finish, done := make(chan context.Context), make(chan struct{}), make(chan error, 1)
	go func() {
		done <- n.locks.Do(ctx, name, func(ctx context.Context, _ etcdlock.Token) error {
			granted <- ctx
			<-finish
			return nil
		}, opts...)
	}()
	select {
	case err := <-done:
		return held{}, err
	case work := <-granted:
		return held{
			err:     func() error { return context.Cause(work) },
			release: func(context.Context) error { close(finish); return <-done },
		}, nil
	}
}

func (n *node) takeMutex(ctx context.Context, name string) (held, error) {
	session, err := n.liveSession(ctx)
	if err != nil {
		return held{}, err
	}
	m := concurrency.NewMutex(session, "/mutex/"+name)
	return held{err: func() error { return sessionErr(session) }, release: m.Unlock}, m.Lock(ctx)
}

// liveSession replaces a session that has ended, as a real user of Mutex must.
func (n *node) liveSession(ctx context.Context) (*concurrency.Session, error) {
	if err := n.sessionMu.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer n.sessionMu.Release(1)
	if n.session != nil && sessionErr(n.session) == nil {
		return n.session, nil
	}
	lease, err := n.etcd.Grant(ctx, int64(ttlOf(n.cfg)/time.Second))
	if err != nil {
		return nil, err
	}
	n.session, err = concurrency.NewSession(n.etcd, concurrency.WithLease(lease.ID))
	return n.session, err
}

func sessionErr(session *concurrency.Session) error {
	select {
	case <-session.Done():
		return fmt.Errorf("the session ended: %w", etcdlock.ErrLost)
	default:
		return nil
	}
}

// takeMany takes count locks, with a number of callers. After an error it returns those that it took.
func (n *node) takeMany(ctx context.Context, callers, count int) ([]held, error) {
	locks := make([]held, count)
	err := inParallel(ctx, callers, count, func(_ context.Context, i int) error {
		l, err := n.take(ctx, manyPrefix+strconv.Itoa(i))
		if err == nil {
			locks[i] = l
		}
		return err
	})
	return slices.DeleteFunc(locks, func(l held) bool { return l.release == nil }), err
}

// isOneOfMany reports whether a key is the record of one of takeMany's locks.
func isOneOfMany(kv *mvccpb.KeyValue) bool { return bytes.Contains(kv.Key, []byte("/"+manyPrefix)) }

// end releases the lock, and returns its loss, or else the release's error.
func (l held) end(ctx context.Context) error { return errors.Join(l.err(), l.release(ctx)) }

// endAll releases the locks all at once, and counts those that had been lost.
func endAll(ctx context.Context, locks []held) (lost int) {
	errs := make([]error, len(locks))
	var group sync.WaitGroup
	for i, l := range locks {
		group.Go(func() { errs[i] = l.end(ctx) })
	}
	group.Wait()
	return count(errs, isLoss)
}

func isLoss(err error) bool { return errors.Is(err, etcdlock.ErrLost) }
