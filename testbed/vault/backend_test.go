package vault

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/hashicorp/vault/sdk/physical"

	"github.com/etcdlock/etcdlock"
)

type backend struct{ locks *etcdlock.Client }

func (b backend) HAEnabled() bool { return true }

func (b backend) LockWith(key, value string) (physical.Lock, error) {
	return &haLock{locks: b.locks, key: key, value: value}, nil
}

type haLock struct {
	locks      *etcdlock.Client
	key, value string
	held       atomic.Pointer[etcdlock.Lock]
}

func (l *haLock) Lock(stop <-chan struct{}) (lost <-chan struct{}, err error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		select {
		case <-stop:
			cancel()
		case <-ctx.Done():
		}
	}()
	lock, err := l.locks.Acquire(ctx, l.key, etcdlock.WithHolder(l.value))
	if errors.Is(err, context.Canceled) {
		return nil, nil // Vault expects no error when it stops the wait.
	} else if err != nil {
		return nil, err
	}
	l.held.Store(lock)
	return lock.Context().Done(), nil
}

func (l *haLock) Unlock() error {
	if lock := l.held.Swap(nil); lock != nil {
		return lock.Release(context.Background())
	}
	return nil
}

func (l *haLock) Value() (held bool, value string, err error) {
	record, err := l.locks.Inspect(context.Background(), l.key)
	if errors.Is(err, etcdlock.ErrNotHeld) {
		return false, "", nil
	}
	return err == nil, record.Grant.Holder, err
}
