package scenarios

import (
	"context"
	"errors"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// A contender is a lock library in the scenarios that compare two.
type contender struct {
	name     string
	asserted bool // the peer is only measured
	newUser  func(b *bed, etcd *clientv3.Client, timeout time.Duration) acquirer
}

var ours = contender{name: "etcdlock", asserted: true, newUser: newEtcdlockUser}

// An acquirer waits for a lock. It stands for one process, and serves one goroutine.
type acquirer func(ctx context.Context, name string) (hold, error)

type hold struct {
	lost     <-chan struct{}
	why      func() error // says why it was lost; nil for the peer
	owned    clientv3.Cmp
	release  func(context.Context) error
	failures int // errors that the caller had to retry
}

func (h hold) told() bool {
	select {
	case <-h.lost:
		return true
	default:
		return false
	}
}

// forEachContender runs a scenario on every server, with this library and, with -peer, with etcd's own.
func forEachContender(t *testing.T, cfg cluster.Config, scenario func(*bed, contender)) {
	t.Parallel()
	contenders := []contender{ours}
	if *withPeer {
		contenders = append(contenders, contender{name: "Mutex", newUser: newMutexUser})
	}
	for _, c := range contenders {
		t.Run(c.name, func(t *testing.T) {
			on(t, everyServer, cfg, func(b *bed) {
				b.compared, b.peer = true, !c.asserted
				scenario(b, c)
			})
		})
	}
}

// users returns as many users as there are holders, each with connections of its own. The timeout is for one attempt, where the library
// leaves retries to its caller.
func (c contender) users(b *bed, cfg clientv3.Config, timeout time.Duration) []acquirer {
	users := make([]acquirer, holders)
	for i := range users {
		users[i] = c.newUser(b, b.connect(cfg), timeout)
	}
	return users
}

func newEtcdlockUser(b *bed, etcd *clientv3.Client, _ time.Duration) acquirer {
	locks := b.locksOn(etcd, etcdlock.Config{})
	return func(ctx context.Context, name string) (hold, error) {
		lock, err := locks.Acquire(ctx, name)
		if err != nil {
			return hold{}, err
		}
		return holdOf(lock), nil
	}
}

func holdOf(lock *etcdlock.Lock) hold {
	return hold{lost: lock.Context().Done(), why: lock.Err, owned: lock.Cmp(), release: lock.Release}
}

// newMutexUser uses concurrency.Mutex as a careful caller would: one session, replaced when it ends, and a retry after
// each error or timeout.
func newMutexUser(_ *bed, etcd *clientv3.Client, timeout time.Duration) acquirer {
	var session *concurrency.Session
	attempt := func(ctx context.Context, name string) (hold, error) {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		if session == nil || (hold{lost: session.Done()}).told() {
			lease, err := etcd.Grant(ctx, int64(defaultTTL/time.Second)) // NewSession's own grant has no timeout
			if err != nil {
				return hold{}, err
			}
			if session, err = concurrency.NewSession(etcd, concurrency.WithLease(lease.ID)); err != nil {
				return hold{}, err
			}
		}
		mutex := concurrency.NewMutex(session, name)
		// Lock cleans up after a timeout with no deadline of its own, which hangs on a frozen member.
		locked := make(chan error, 1)
		go func() { locked <- mutex.Lock(ctx) }()
		select {
		case err := <-locked:
			return hold{lost: session.Done(), owned: mutex.IsOwner(), release: mutex.Unlock}, err
		case <-ctx.Done():
			return hold{}, ctx.Err()
		}
	}
	return func(ctx context.Context, name string) (hold, error) {
		for failures := 0; ; failures++ {
			h, err := attempt(ctx, name)
			if h.failures = failures; err == nil || ctx.Err() != nil {
				return h, errors.Join(err, ctx.Err())
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
}
