package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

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

func (w *way) String() string { return string(*w) }

func (w *way) Set(name string) error {
	ways := []way{byAcquire, byDo, byMutex}
	if *w = way(name); !slices.Contains(ways, *w) {
		return fmt.Errorf("want one of %v", ways)
	}
	return nil
}

// A held lock, whichever way it was taken. A loss matches etcdlock.ErrLost.
type held struct {
	err     func() error
	release step
}

// A node stands for one process: it has a connection of its own, and on it one Client or one session.
type node struct {
	etcd  *clientv3.Client
	way   way
	cfg   etcdlock.Config
	locks *etcdlock.Client // nil for Mutex

	sessionMu *semaphore.Weighted
	session   *concurrency.Session
}

// newNode returns once it is connected. Of cfg, Mutex uses Prefix and TTL.
func newNode(ctx context.Context, conn clientv3.Config, w way, cfg etcdlock.Config) (*node, error) {
	etcd, err := clientv3.New(conn)
	if err != nil {
		return nil, err
	}
	n := &node{etcd: etcd, way: w, cfg: cfg, sessionMu: semaphore.NewWeighted(1)}
	if _, err = etcd.Get(ctx, cfg.Prefix); err == nil && w != byMutex {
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

// take waits for a lock. ctx should last for as long as the lock is held.
func (n *node) take(ctx context.Context, name string) (held, error) {
	switch n.way {
	case byDo:
		return n.takeByDo(ctx, name)
	case byMutex:
		return n.takeMutex(ctx, name)
	}
	l, err := n.locks.Acquire(ctx, name)
	if err != nil {
		return held{}, err
	}
	return held{l.Err, l.Release}, nil
}

func (n *node) takeByDo(ctx context.Context, name string) (held, error) {
	granted, finish, done := make(chan context.Context), make(chan struct{}), make(chan error, 1)
	go func() {
		done <- n.locks.Do(ctx, name, func(ctx context.Context, _ etcdlock.Token) error {
			granted <- ctx
			<-finish
			return nil
		})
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
	m := concurrency.NewMutex(session, n.cfg.Prefix+"/"+name)
	return held{func() error { return sessionErr(session) }, m.Unlock}, m.Lock(ctx)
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
	lease, err := n.etcd.Grant(ctx, int64(n.cfg.TTL/time.Second))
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

// takeMany takes the first count of lockName. After an error it returns those that it took.
func (n *node) takeMany(ctx context.Context, count int) ([]held, error) {
	locks := make([]held, count)
	err := inParallel(ctx, 64, count, func(_ context.Context, i int) error {
		l, err := n.take(ctx, lockName(i))
		if err == nil {
			locks[i] = l
		}
		return err
	})
	return slices.DeleteFunc(locks, func(l held) bool { return l.release == nil }), err
}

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
