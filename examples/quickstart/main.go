// Quickstart is the README's program. It takes a lock, and makes a write that etcd accepts only while that lock is held.
//
//	go run ./examples/quickstart localhost:2379
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"time"

	"github.com/etcdlock/etcdlock"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil { // The arguments are etcd's addresses.
		log.Fatal(err)
	}
}

func run(ctx context.Context, endpoints []string) error {
	etcd, err := etcdlock.Connect(clientv3.Config{Endpoints: endpoints})
	if err != nil {
		return err
	}
	defer etcd.Close()
	locks, err := etcdlock.New(etcd, etcdlock.Config{})
	if err != nil {
		return err
	}
	defer locks.Close()

	// Do waits up to 10 s for the lock, runs the function, and releases the lock.
	return locks.Do(ctx, "account/42", func(ctx context.Context, token etcdlock.Token) error {
		stillHeld := locks.Cmp("account/42", token) // This comparison fences the write.
		resp, err := etcd.Txn(ctx).If(stillHeld).Then(clientv3.OpPut("/balance/42", "100")).Commit()
		if err == nil && !resp.Succeeded {
			return errors.New("the lock was lost, so etcd refused the write")
		}
		return err
	}, etcdlock.WithMaxWait(10*time.Second))
}
