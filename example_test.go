package etcdlock_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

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
	fence   etcdlock.Fence // A fence lives with its resource, which here is balance.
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

// shared is the etcd of the examples below.
var shared *etcdtest.Cluster

func TestMain(m *testing.M) {
	var err error
	if shared, err = etcdtest.Start(); err != nil {
		log.Fatal(err)
	}
	m.Run()
	if err := errors.Join(shared.Close(), goleak.Find()); err != nil {
		log.Fatal(err)
	}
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

	wait, cancel := context.WithTimeout(ctx, 30*time.Second) // The timeout limits the wait, and not the time the lock is held.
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
	grant := lock.Grant() // Read the grant after Detach, which changes the token. Send it to another process as JSON.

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

func ExampleClient_DoAll() {
	etcd, locks := shared.Client(), exampleClient("/all")
	defer locks.Close()

	err := locks.DoAll(context.Background(), []string{"a", "b"}, func(ctx context.Context, token etcdlock.Token) error {
		// One token fences both names.
		resp, err := etcd.Txn(ctx).If(locks.Cmp("a", token), locks.Cmp("b", token)).
			Then(clientv3.OpPut("/balance/a", "90"), clientv3.OpPut("/balance/b", "110")).Commit()
		if err != nil {
			return err
		}
		fmt.Println("written:", resp.Succeeded)
		return nil
	})
	if err != nil {
		log.Panic(err)
	}
	// Output: written: true
}

func ExampleClient_DoAny() {
	locks, ctx := exampleClient("/any"), context.Background()
	defer locks.Close()
	if _, err := locks.TryAcquire(ctx, "slot/0"); err != nil {
		log.Panic(err)
	}

	err := locks.DoAny(ctx, []string{"slot/0", "slot/1"}, func(_ context.Context, slot etcdlock.Grant) error {
		fmt.Println("working in", slot.Name)
		return nil
	})
	if err != nil {
		log.Panic(err)
	}
	// Output: working in slot/1
}

func ExampleClient_Observe() {
	locks, ctx := exampleClient("/observe"), context.Background()
	defer locks.Close()

	for leader, err := range locks.Observe(ctx, "leader") {
		switch {
		case errors.Is(err, etcdlock.ErrUnavailable): // Observe yields the holder again when etcd is back.
		case err != nil:
			log.Panic(err)
		case leader.Token == 0:
			fmt.Println("nobody leads")
			if _, err := locks.TryAcquire(ctx, "leader", etcdlock.WithHolder("app-1:8080")); err != nil {
				log.Panic(err)
			}
		default:
			fmt.Println(leader.Holder, "leads")
			return
		}
	}
	// Output:
	// nobody leads
	// app-1:8080 leads
}

func ExampleWithMaxWait() {
	locks, ctx := exampleClient("/maxwait"), context.Background()
	defer locks.Close()
	if _, err := locks.TryAcquire(ctx, "backup"); err != nil {
		log.Panic(err)
	}

	backup := func(context.Context, etcdlock.Token) error { return nil } // WithMaxWait does not limit the work.
	err := locks.Do(ctx, "backup", backup, etcdlock.WithMaxWait(time.Second))
	fmt.Println(errors.Is(err, etcdlock.ErrHeld), errors.Is(err, context.DeadlineExceeded))
	// Output: true false
}

func ExampleWithMinHold() {
	locks, ctx := exampleClient("/minhold"), context.Background()
	defer locks.Close()

	for _, host := range []string{"app-1", "app-2"} { // The hosts' clocks reach the hour at different times.
		err := locks.Do(ctx, "hourly-report", func(context.Context, etcdlock.Token) error {
			fmt.Println(host, "runs it")
			return nil
		}, etcdlock.WithMaxWait(0), etcdlock.WithMinHold(30*time.Minute))
		if errors.Is(err, etcdlock.ErrHeld) {
			fmt.Println(host, "skips it")
		} else if err != nil {
			log.Panic(err)
		}
	}
	// Output:
	// app-1 runs it
	// app-2 skips it
}

func ExampleWithNote() {
	locks, ctx := exampleClient("/note"), context.Background()
	defer locks.Close()
	if _, err := locks.TryAcquire(ctx, "deploy", etcdlock.WithNote("rolling out v2")); err != nil {
		log.Panic(err)
	}

	record, err := locks.Inspect(ctx, "deploy")
	if err != nil {
		log.Panic(err)
	}
	fmt.Printf("%s: %s\n", record.Grant.Holder, record.Note) // record.Since is when the lock was acquired.
	// Output: worker-1: rolling out v2
}

func ExampleWithTTL() {
	locks, ctx := exampleClient("/ttl"), context.Background()
	defer locks.Close()
	lock, err := locks.TryAcquire(ctx, "maintenance", etcdlock.WithTTL(time.Hour))
	if err != nil {
		log.Panic(err)
	}

	validUntil, err := lock.Detach() // The grant now lasts an hour without any renewal.
	if err != nil {
		log.Panic(err)
	}
	fmt.Println("trusted for", time.Until(validUntil).Round(time.Minute)) // The last tenth is a safety margin.
	// Output: trusted for 54m0s
}

func ExampleConnect() {
	etcd, err := etcdlock.Connect(clientv3.Config{Endpoints: shared.Endpoints()})
	if err != nil {
		log.Panic(err)
	}
	defer etcd.Close()
	locks, err := etcdlock.New(etcd, etcdlock.Config{})
	if err != nil {
		log.Panic(err)
	}
	defer locks.Close()

	fmt.Println(locks.Do(context.Background(), "backup", func(context.Context, etcdlock.Token) error { return nil }))
	// Output: <nil>
}

func ExampleLockContext() {
	locks := exampleClient("/lockcontext")
	defer locks.Close()
	ctx, shutDown := context.WithCancel(context.Background())
	defer shutDown()

	err := locks.Do(ctx, "leader", func(ctx context.Context, _ etcdlock.Token) error {
		shutDown() // As a signal would.
		<-ctx.Done()

		// The lock is held until the work returns, so there is time for a last write, unless the lock is lost.
		flush, cancel := context.WithTimeout(etcdlock.LockContext(ctx), 30*time.Second)
		defer cancel()
		_, err := shared.Client().Put(flush, "/checkpoint", "42")
		return err
	})
	fmt.Println(err)
	// Output: <nil>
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
