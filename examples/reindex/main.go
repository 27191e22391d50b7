// Reindex shows a fence that outlasts its process. An HTTP service keeps an index in a file, with the largest token
// that it has accepted, and rebuilders take turns to add to it. One of them stalls and loses the lock. The service
// restarts, and still refuses that rebuilder's write.
//
// It starts an etcd of its own, so it needs no set-up:
//
//	go run ./examples/reindex
//
// The story goes to standard output, and the locks' events to standard error, through log/slog.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

const lockName = "index"

func main() {
	if len(os.Args) > 1 {
		fmt.Fprintln(os.Stderr, "usage: reindex (it takes no arguments)")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Stdout, slog.Default())
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "reindex:", err)
		os.Exit(1)
	}
}

// logEvents is a Config.OnEvent. An Event knows how to log itself.
func logEvents(logger *slog.Logger) func(etcdlock.Event) {
	return func(e etcdlock.Event) {
		level := slog.LevelInfo
		if e.Kind == etcdlock.EventLost || e.Kind == etcdlock.EventRenewalFailed {
			level = slog.LevelWarn
		}
		logger.Log(context.Background(), level, "etcdlock", "event", e)
	}
}

type demo struct {
	out     io.Writer
	cluster *etcdtest.Cluster
	locks   *etcdlock.Client
	service *service
	index   indexClient
}

func run(ctx context.Context, out io.Writer, logger *slog.Logger) (err error) {
	dir, err := os.MkdirTemp("", "reindex")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	d := &demo{out: out}
	if d.cluster, err = etcdtest.Start(); err != nil {
		return err
	}
	defer d.cluster.Close()
	if d.locks, err = etcdlock.New(d.cluster.Client(), etcdlock.Config{OnEvent: logEvents(logger)}); err != nil {
		return err
	}
	defer d.locks.Close()
	if d.service, d.index.addr, err = startService(filepath.Join(dir, "index.json")); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.service.stop()) }()

	if err := d.takeTurns(ctx); err != nil {
		return err
	}
	if err := d.stallAndRestart(ctx); err != nil {
		return err
	}
	saved, err := os.ReadFile(d.service.path)
	if err != nil {
		return err
	}
	d.say("the file holds %s", saved)
	return nil
}

func (d *demo) say(format string, args ...any) { fmt.Fprintf(d.out, format+"\n", args...) }

// rebuild adds a section to the index, under the lock. It calls meanwhile between its read and its write.
func (d *demo) rebuild(ctx context.Context, section string, meanwhile func() error) error {
	return d.locks.Do(ctx, lockName, func(ctx context.Context, token etcdlock.Token) error {
		index, err := d.index.read(ctx, token)
		if err != nil {
			return err
		}
		if err := meanwhile(); err != nil {
			return err
		}
		if err := d.index.write(ctx, token, append(index, section)); err != nil {
			return err
		}
		d.say("%s: added with token %d", section, token)
		return nil
	}, etcdlock.WithHolder(section))
}

func (d *demo) takeTurns(ctx context.Context) error {
	sections := []string{"books", "films", "music"}
	errs := make([]error, len(sections))
	var running sync.WaitGroup
	for i, section := range sections {
		running.Go(func() { errs[i] = d.rebuild(ctx, section, func() error { return nil }) })
	}
	running.Wait()
	return errors.Join(errs...)
}

// stallAndRestart plays the worst order: the old holder's write arrives after its successor has only read, and after
// the service has lost its memory.
func (d *demo) stallAndRestart(ctx context.Context) error {
	stalled, err := d.locks.Acquire(ctx, lockName, etcdlock.WithHolder("games"))
	if err != nil {
		return err
	}
	defer func() { _ = stalled.Release(ctx) }() // reports the loss that is staged here
	outdated, err := d.index.read(ctx, stalled.Token())
	if err != nil {
		return err
	}
	d.say("games: read with token %d, then stalled until its lease expired", stalled.Token())
	d.cluster.ExpireLease(fmt.Sprintf("/etcdlock/%02d/%s", etcdlock.Shard(lockName), lockName))

	return d.rebuild(ctx, "maps", func() error {
		d.say("maps: took the lock and read")
		if err := d.restartService(); err != nil {
			return err
		}
		d.say("the service restarted")
		// Not under the lock's context: a process that has just woken has not yet heard of its loss.
		err := d.index.write(ctx, stalled.Token(), append(outdated, "games"))
		if err == nil {
			return errors.New("the service accepted a stale write")
		}
		if !errors.Is(err, etcdlock.ErrStale) {
			return err
		}
		d.say("games: woke, wrote, and was refused: %v", err)
		return nil
	})
}

func (d *demo) restartService() error {
	if err := d.service.stop(); err != nil {
		return err
	}
	restarted, addr, err := startService(d.service.path)
	if err == nil {
		d.service, d.index.addr = restarted, addr
	}
	return err
}
