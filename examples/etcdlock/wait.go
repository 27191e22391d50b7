package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/timeflag"
)

// waiting is how run and acquire wait for a lock. All its flags but --note are those of flock(1).
type waiting struct {
	nonblock, bounded, verbose bool
	wait                       timeflag.Value
	note                       string
	progress                   io.Writer // for --verbose
}

func newWaiting(cmd *cobra.Command, progress io.Writer) *waiting {
	w, flags := &waiting{progress: progress}, cmd.Flags()
	flags.BoolVarP(&w.nonblock, "nonblock", "n", false, "fail if the lock is held, whatever --wait says (also --nb)")
	flags.VarP(&w.wait, "wait", "w", "fail if the lock is still held after this long; 0 is -n (also --timeout)")
	flags.BoolVar(&w.verbose, "verbose", false, "say whom it waits for, and how long the lock took or why it was not taken")
	flags.StringVar(&w.note, "note", "", "why the lock is held, in up to 256 bytes of `TEXT`; '' for none")
	addFlockFlags(flags)
	cmd.PreRunE = func(*cobra.Command, []string) error {
		w.bounded = flags.Changed("wait")
		return cmp.Or(refuseFlockFlags(flags), connect.CheckValue(flags.Lookup("note"), true))
	}
	return w
}

func (w *waiting) tell(message string) {
	if w.verbose {
		sayTo(w.progress, message)
	}
}

func (w *waiting) acquire(ctx context.Context, client *etcdlock.Client, name string) (lock *etcdlock.Lock, err error) {
	began := time.Now()
	defer func() {
		if err == nil {
			w.tell(fmt.Sprintf("getting lock took %.6f seconds", time.Since(began).Seconds()))
		}
	}()

	// Acquire alone would ride out a wrong endpoint for ever.
	options := noteOptions(w.note)
	lock, err = client.TryAcquire(ctx, name, options...)
	held, ok := errors.AsType[*etcdlock.HeldError](err)
	left := w.wait.Duration - time.Since(began)
	if !ok || w.nonblock || w.bounded && left <= 0 {
		return lock, err
	}
	if w.bounded {
		options = append(options, etcdlock.WithMaxWait(left))
	}
	if message := fmt.Sprintf("waiting for %q, held by %q with token %d", name, held.Holder, held.Token); w.verbose {
		w.tell(message)
	} else if term.IsTerminal(int(os.Stderr.Fd())) {
		say(message)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go reportOutages(ctx, client, name)
	// A wait may be too short for a second answer. That is no outage, and the first answer stands.
	short := w.bounded && left < time.Since(began)+time.Second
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
			say(fmt.Sprintf("still waiting, but cannot %s", strings.TrimPrefix(err.Error(), "etcdlock: ")))
		}
	}
}
