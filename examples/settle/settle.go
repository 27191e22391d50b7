package main

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock"
)

const payment = 100

var accounts = []string{"account/1", "account/2"}

// worker stands for one process of a service.
type worker struct {
	name  string
	locks *etcdlock.Client
	books *ledger
	story *timeline
}

// settle pays into an account. This is the pattern to copy: work under the lock, and show its token at every access.
func (w *worker) settle(ctx context.Context, account string) error {
	return w.locks.Do(ctx, account, func(_ context.Context, token etcdlock.Token) error {
		balance, err := w.books.read(account, token)
		if err != nil {
			return err
		}
		time.Sleep(50 * time.Millisecond) // the work: without the lock, another worker would get in here
		if err := w.books.write(account, token, balance+payment); err != nil {
			return err
		}
		w.story.tell(w.name, account, token, "settles: %d -> %d", balance, balance+payment)
		return nil
	})
}

// takeTurns has all workers go for all accounts at once.
func takeTurns(ctx context.Context, workers []*worker) error {
	errs := make([]error, len(workers))
	var wg sync.WaitGroup
	for i, w := range workers {
		wg.Go(func() {
			for _, account := range accounts {
				errs[i] = errors.Join(errs[i], w.settle(ctx, account))
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

// stallAndTakeOver takes slow through the steps of settle, and stops it halfway until rival has had the lock.
func stallAndTakeOver(ctx context.Context, slow, rival *worker, account string) error {
	lock, err := slow.locks.Acquire(ctx, account)
	if err != nil {
		return err
	}
	defer func() { _ = lock.Release(ctx) }()
	token := lock.Token()
	balance, err := slow.books.read(account, token)
	if err != nil {
		return err
	}

	// A paused process sends no renewals, and releases nothing. Detach has the same effect, so the lease really runs
	// out in etcd.
	if _, err := lock.Detach(); err != nil {
		return err
	}
	slow.story.tell(slow.name, account, token, "reads %d, then stalls", balance)

	record, err := rival.locks.Inspect(ctx, account)
	if err != nil {
		return err
	}
	rival.story.tell(rival.name, account, 0, "waits: %s holds the lock, and its lease has about %v left",
		record.Grant.Holder, record.ExpiresIn.Round(time.Second))
	if err := rival.settle(ctx, account); err != nil {
		return err
	}

	// Asking lock.Err first would not make this safe: the pause can come just after the question.
	slow.story.tell(slow.name, account, token, "wakes up and writes %d", balance+payment)
	err = slow.books.write(account, token, balance+payment)
	if stale, ok := errors.AsType[*etcdlock.StaleError](err); ok {
		slow.story.tell(slow.name, account, token, "is REFUSED: the ledger has seen token %v", stale.Largest)
		return slow.settle(ctx, account)
	} else if err != nil {
		return err
	}
	slow.story.tell(slow.name, account, token, "is ACCEPTED, and overwrites the payment of %s", rival.name)
	return nil
}
