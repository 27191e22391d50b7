// Command service stands for a user's service in the tests of package compat. They compile this file against each
// version of the library, so it keeps to the API of the first release.
//
//	service ENDPOINT PREFIX busy      holds many locks, detaches one, and prints its token
//	service ENDPOINT PREFIX contend   has several Clients take turns at one name, and prints each turn
//
// It runs until its standard input ends.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdlock/etcdlock"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: service ENDPOINT PREFIX busy|contend")
	}
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	var err error
	switch s := (service{endpoint: os.Args[1], prefix: os.Args[2]}); os.Args[3] {
	case "busy":
		err = s.withClient(ctx, detachWhileBusy)
	case "contend":
		const clients = 4
		err = together(clients, func(int) error { return s.withClient(ctx, takeTurns) })
	default:
		err = fmt.Errorf("unknown role %q", os.Args[3])
	}
	if err != nil {
		log.Fatal(err)
	}
}

type service struct{ endpoint, prefix string }

func (s service) withClient(ctx context.Context, use func(context.Context, *etcdlock.Client) error) error {
	etcd, err := clientv3.New(clientv3.Config{Endpoints: []string{s.endpoint}, Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	defer etcd.Close()
	locks, err := etcdlock.New(etcd, etcdlock.Config{Prefix: s.prefix, Holder: "service"})
	if err != nil {
		return err
	}
	return errors.Join(use(ctx, locks), locks.Close())
}

// detachWhileBusy holds 20 locks by Acquire and 20 by Do, and fails if one of them is lost.
func detachWhileBusy(ctx context.Context, locks *etcdlock.Client) error {
	const others = 40
	held := make(chan struct{}, others)
	hold := func(lockCtx context.Context) error {
		held <- struct{}{}
		select {
		case <-ctx.Done():
			return nil
		case <-lockCtx.Done():
			return context.Cause(lockCtx)
		}
	}
	return together(others+1, func(i int) error {
		name, background := fmt.Sprint("other/", i), context.Background()
		switch {
		case i == others:
			for range others {
				<-held
			}
			return detach(ctx, locks)
		case i%2 == 0:
			return locks.Do(background, name, func(ctx context.Context, _ etcdlock.Token) error { return hold(ctx) })
		}
		lock, err := locks.Acquire(background, name)
		if err != nil {
			return err
		}
		return errors.Join(hold(lock.Context()), lock.Release(background))
	})
}

func detach(ctx context.Context, locks *etcdlock.Client) error {
	lock, err := locks.Acquire(ctx, "detached")
	if err != nil {
		return err
	}
	if _, err := lock.Detach(); err != nil {
		return err
	}
	_, err = fmt.Println(lock.Token())
	return err
}

// takeTurns prints the token of each turn, and when its work began and ended in Unix nanoseconds.
func takeTurns(ctx context.Context, locks *etcdlock.Client) error {
	for ctx.Err() == nil {
		err := locks.Do(ctx, "contended", func(_ context.Context, token etcdlock.Token) error {
			began := time.Now()
			time.Sleep(5 * time.Millisecond)
			_, err := fmt.Println(token, began.UnixNano(), time.Now().UnixNano())
			return err
		})
		if err != nil && !errors.Is(err, context.Canceled) {
			return err
		}
	}
	return nil
}

// together runs n calls at once, and returns at the first error.
func together(n int, call func(i int) error) error {
	results := make(chan error, n)
	for i := range n {
		go func() { results <- call(i) }()
	}
	for range n {
		if err := <-results; err != nil {
			return err
		}
	}
	return nil
}
