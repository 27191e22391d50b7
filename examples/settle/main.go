// Settle shows why a lock needs a fencing token. Three workers settle payments into accounts, each account under its
// own lock. Then one worker stalls past its lease, a rival takes over, and the first wakes up and writes.
//
//	go run ./examples/settle             # the late write is refused, and the books are right
//	go run ./examples/settle --no-fence  # the late write erases a payment: exit status 1
//
// It starts its own etcd, unless --endpoints names one. Start reading at settle.go.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

type options struct {
	endpoints string
	noFence   bool
	ttl       time.Duration
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	status := command(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

func command(ctx context.Context, args []string, stdout, stderr io.Writer) (status int) {
	var o options
	flags := flag.NewFlagSet("settle", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.StringVar(&o.endpoints, "endpoints", "", "comma-separated etcd `URLs` (default: an embedded etcd)")
	flags.BoolVar(&o.noFence, "no-fence", false, "let the ledger ignore tokens, and so lose a payment")
	flags.DurationVar(&o.ttl, "ttl", 10*time.Second, "the length of a lease, and so of the stall")
	switch err := flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		return 0
	case err != nil:
		return 2
	case flags.NArg() > 0:
		fmt.Fprintf(stderr, "settle: unexpected argument %q; see --help\n", flags.Arg(0))
		return 2
	}
	if err := run(ctx, o, stdout); err != nil {
		fmt.Fprintln(stderr, "settle:", err)
		return 1
	}
	return 0
}

func run(ctx context.Context, o options, out io.Writer) error {
	endpoints := strings.Fields(strings.ReplaceAll(o.endpoints, ",", " "))
	if o.endpoints == "" {
		cluster, err := etcdtest.Start()
		if err != nil {
			return err
		}
		defer cluster.Close()
		endpoints = cluster.Endpoints()
	}
	etcd, err := clientv3.New(clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	defer etcd.Close()

	books, story := newLedger(!o.noFence), newTimeline(out)
	prefix := "/etcdlock-settle/" + rand.Text() // keeps clear of real locks, and of other runs
	var workers []*worker
	for _, name := range []string{"worker-1", "worker-2", "worker-3"} {
		locks, err := etcdlock.New(etcd, etcdlock.Config{Prefix: prefix, Holder: name, TTL: o.ttl})
		if err != nil {
			return err
		}
		defer locks.Close()
		workers = append(workers, &worker{name: name, locks: locks, books: books, story: story})
	}

	ctx, cancel := context.WithTimeout(ctx, o.ttl+20*time.Second)
	defer cancel()
	// Acquire would ride out an outage in silence. Inspect reports a wrong address in a few seconds.
	if _, err := workers[0].locks.Inspect(ctx, accounts[0]); !errors.Is(err, etcdlock.ErrNotHeld) {
		return fmt.Errorf("etcd at %s: %w", strings.Join(endpoints, ","), err)
	}

	story.heading("Three workers each pay %d into two accounts. Each account's lock lets in one at a time.", payment)
	if err := takeTurns(ctx, workers); err != nil {
		return err
	}
	story.heading("Now a worker stalls between its read and its write, for longer than its lease.")
	if err := stallAndTakeOver(ctx, workers[0], workers[1], accounts[0]); err != nil {
		return err
	}
	story.heading("The books:")
	return books.audit(out)
}
