package etcdlock_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func Example() {
	cluster, err := etcdtest.Start() // A service uses the *clientv3.Client that it already has.
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()
	fmt.Println(deposit(context.Background(), cluster.Client()), balance)
	// Output: <nil> 100
}

var (
	fence   etcdlock.Fence // It lives with the resource, here a variable.
	balance int
)

func deposit(ctx context.Context, etcd *clientv3.Client) error {
	locks, err := etcdlock.New(etcd, etcdlock.Config{})
	if err != nil {
		return err
	}
	defer locks.Close()

	return locks.Do(ctx, "account/42", func(ctx context.Context, token etcdlock.Token) error {
		// ctx ends if the lock is lost. The resource refuses a token below the largest that it has seen.
		return fence.Do(token, func() error { return settle(ctx) })
	})
}

func settle(context.Context) error {
	balance += 100
	return nil
}

// exampleClient returns a Client on the tests' etcd.
func exampleClient(prefix string) *etcdlock.Client {
	locks, err := etcdlock.New(shared.Client(), etcdlock.Config{Prefix: prefix, Holder: "worker-1"})
	if err != nil {
		log.Panic(err)
	}
	return locks
}

func ExampleClient_TryAcquire() {
	locks, ctx := exampleClient("/try"), context.Background()
	defer locks.Close()

	lock, err := locks.TryAcquire(ctx, "nightly-report")
	if err != nil {
		log.Panic(err)
	}
	_, err = locks.TryAcquire(ctx, "nightly-report") // Locks are not re-entrant.
	if held, ok := errors.AsType[*etcdlock.HeldError](err); ok {
		fmt.Println("held by", held.Holder)
	}
	fmt.Println(lock.Release(ctx))
	// Output:
	// held by worker-1
	// <nil>
}

func ExampleLock_Cmp() {
	etcd, locks, ctx := shared.Client(), exampleClient("/cmp"), context.Background()
	defer locks.Close()

	wait, cancel := context.WithTimeout(ctx, 30*time.Second) // It bounds the wait, not the hold.
	defer cancel()
	lock, err := locks.Acquire(wait, "config")
	if err != nil {
		log.Panic(err)
	}
	defer lock.Release(ctx) //nolint:errcheck // The transaction has already said whether the lock was held.

	resp, err := etcd.Txn(lock.Context()).If(lock.Cmp()).Then(clientv3.OpPut("/config/version", "2")).Commit()
	if err != nil {
		log.Panic(err)
	}
	fmt.Println("written:", resp.Succeeded)
	// Output: written: true
}

func ExampleLock_Detach() {
	locks, ctx := exampleClient("/detach"), context.Background()
	defer locks.Close()
	lock, err := locks.TryAcquire(ctx, "migration")
	if err != nil {
		log.Panic(err)
	}
	if _, err := lock.Detach(); err != nil {
		log.Panic(err)
	}
	grant := lock.Grant() // Send it to another process, as JSON.

	other := exampleClient("/detach")
	defer other.Close()
	validUntil, err := other.Renew(ctx, grant)
	fmt.Println(err, validUntil.After(time.Now()))
	fmt.Println(other.Release(ctx, grant))
	// Output:
	// <nil> true
	// <nil>
}

func ExampleClient_List() {
	locks, ctx := exampleClient("/list"), context.Background()
	defer locks.Close()
	err := locks.Do(ctx, "account/42", func(ctx context.Context, _ etcdlock.Token) error {
		for grant, err := range locks.List(ctx) {
			if err != nil {
				return err
			}
			fmt.Println(grant.Name, "is held by", grant.Holder)
		}
		return nil
	})
	if err != nil {
		log.Panic(err)
	}
	// Output: account/42 is held by worker-1
}

func ExampleEvent() {
	locks, err := etcdlock.New(shared.Client(), etcdlock.Config{OnEvent: func(e etcdlock.Event) {
		level := slog.LevelDebug
		if e.Kind == etcdlock.EventLost || e.Kind == etcdlock.EventRenewalFailed {
			level = slog.LevelWarn
		}
		slog.Log(context.Background(), level, "lock", "event", e)
	}})
	if err != nil {
		log.Panic(err)
	}
	defer locks.Close()
}
