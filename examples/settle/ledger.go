package main

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/etcdlock/etcdlock"
)

// ledger is the resource that the locks protect. Like a database, it knows nothing of etcd: only tokens.
type ledger struct {
	fenced   bool
	accounts map[string]*entry
}

type entry struct {
	fence    etcdlock.Fence // one for each lock name
	balance  atomic.Int64
	payments atomic.Int64 // how many writes were accepted
}

func newLedger(fenced bool) *ledger {
	l := &ledger{fenced: fenced, accounts: map[string]*entry{}}
	for _, account := range accounts {
		l.accounts[account] = new(entry)
	}
	return l
}

// read is fenced too. Otherwise an old holder could still write between the new holder's read and its write.
func (l *ledger) read(account string, token etcdlock.Token) (balance int64, err error) {
	err = l.access(account, token, func(e *entry) { balance = e.balance.Load() })
	return balance, err
}

func (l *ledger) write(account string, token etcdlock.Token, balance int64) error {
	return l.access(account, token, func(e *entry) {
		e.balance.Store(balance)
		e.payments.Add(1)
	})
}

func (l *ledger) access(account string, token etcdlock.Token, use func(*entry)) error {
	e := l.accounts[account]
	if !l.fenced {
		use(e)
		return nil
	}
	return e.fence.Do(token, func() error {
		use(e)
		return nil
	})
}

// audit prints each account, and fails unless every accepted payment is in its balance.
func (l *ledger) audit(out io.Writer) (err error) {
	for _, account := range accounts {
		payments, balance := l.accounts[account].payments.Load(), l.accounts[account].balance.Load()
		verdict := "right"
		if missing := payments*payment - balance; missing != 0 {
			verdict = fmt.Sprintf("WRONG, %d is missing", missing)
			err = errors.New("the books are wrong")
		}
		fmt.Fprintf(out, "  %s  %d payments of %d, balance %d: %s\n", account, payments, payment, balance, verdict)
	}
	return err
}
