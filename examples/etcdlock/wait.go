package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/timeflag"
)

// answerTime is how long etcd has to answer, however short -w is.
const answerTime = time.Second

// waiting is how run and acquire wait for a lock.
type waiting struct {
	*settings
	nonblock, verbose bool
	wait              timeflag.Value
	note              string
	progress          io.Writer // for --verbose
}

func newWaiting(s *settings, flags *pflag.FlagSet, progress io.Writer) *waiting {
	w := &waiting{settings: s, progress: progress}
	flags.BoolVarP(&w.nonblock, "nonblock", "n", false, "fail if the lock is held, even with -w")
	flags.VarP(&w.wait, "wait", "w", "fail after waiting this long; 0 is -n")
	flags.BoolVar(&w.verbose, "verbose", false, "say whom it waits for, and for how long")
	flags.StringVar(&w.note, "note", "", "why it is held: `TEXT` of up to 256 bytes")
	flags.Var(&s.ttl, "ttl", "the lease, in whole seconds (default 10s)")
	flags.Lookup("ttl").DefValue = ""
	addFlockFlags(flags)
	return w
}

// check completes the flags, before anything is connected.
func (w *waiting) check(flags *pflag.FlagSet) error {
	if w.nonblock = w.nonblock || flags.Changed("wait") && w.wait.Duration == 0; !w.nonblock {
		w.maxWait = w.wait.Duration
	}
	return cmp.Or(refuseFlockFlags(flags), connect.CheckValue(flags.Lookup("note"), true))
}

func (w *waiting) tell(format string, args ...any) {
	if w.verbose {
		sayTo(w.progress, format, args...)
	}
}

func (w *waiting) acquire(ctx context.Context, client *etcdlock.Client, name string) (lock *etcdlock.Lock, err error) {
	defer func() {
		if err == nil {
			w.tell("getting lock took %.6f seconds", time.Since(w.began).Seconds())
		}
	}()
	var options []etcdlock.Option
	if w.note != "" {
		options = append(options, etcdlock.WithNote(w.note))
	}

	// The first attempt does not wait, since Acquire would ride out a wrong endpoint for ever. Under -w etcd has just
	// answered, and the time that took says how long a grant's few round trips need on this link.
	bounded, asked, limit := w.maxWait > 0, time.Now(), time.Duration(0)
	if took := asked.Sub(w.began); bounded {
		limit = max(w.maxWait-took, answerTime+2*took)
	}
	first, cancel := within(ctx, limit)
	defer cancel()
	lock, err = client.TryAcquire(first, name, options...)
	held, refused := errors.AsType[*etcdlock.HeldError](err)
	left := w.maxWait - time.Since(w.began)
	if mayWait := refused || bounded && errors.Is(err, etcdlock.ErrUnavailable); !mayWait || w.nonblock || bounded && left <= 0 {
		return lock, err
	}

	if bounded {
		options = append(options, etcdlock.WithMaxWait(left))
	}
	switch format := "waiting for %q, held by %q with token %d"; {
	case !refused:
	case name == os.Getenv("ETCDLOCK_NAME") && held.Token.String() == os.Getenv("ETCDLOCK_TOKEN"):
		// This is no error, because a job may queue the next run in the background.
		say("waiting for %q, which the run that started this command holds; if its job waits for this command, neither will end", name)
	case w.verbose:
		w.tell(format, name, held.Holder, held.Token)
	case term.IsTerminal(int(os.Stderr.Fd())):
		say(format, name, held.Holder, held.Token)
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go reportOutages(ctx, client, name)
	// A wait may be too short for a second answer. That is no outage, and the first answer stands.
	short := refused && bounded && left < time.Since(asked)+answerTime
	if lock, err = client.Acquire(ctx, name, options...); short && errors.Is(err, etcdlock.ErrUnavailable) {
		return nil, held
	}
	return lock, err
}

// reportOutages says why a wait is getting nowhere. Acquire rides out an outage in silence, even one that will not end
// by itself, such as a certificate that is refused. Observe would have each waiter read at every change of a hot lock.
func reportOutages(ctx context.Context, client *etcdlock.Client, name string) {
	for away := false; ; {
		select {
		case <-time.After(5 * time.Second):
		case <-ctx.Done():
			return
		}
		_, err := client.Inspect(ctx, name)
		wasAway := away
		if away = errors.Is(err, etcdlock.ErrUnavailable); away && !wasAway && ctx.Err() == nil {
			say("still waiting, but cannot %s", strings.TrimPrefix(err.Error(), "etcdlock: "))
		}
	}
}
