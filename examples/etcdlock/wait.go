package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/timeflag"
)

// waiting is how run and acquire wait for a lock. Its flags are those of flock(1).
type waiting struct {
	nonblock, bounded, verbose bool
	wait                       timeflag.Value
	progress                   io.Writer // for --verbose
}

func newWaiting(cmd *cobra.Command, progress io.Writer) *waiting {
	w, flags := &waiting{progress: progress}, cmd.Flags()
	flags.BoolVarP(&w.nonblock, "nonblock", "n", false, "fail if the lock is held, whatever --wait says (also --nb)")
	flags.VarP(&w.wait, "wait", "w", "fail if the lock is still held after this long (also --timeout)")
	flags.BoolVar(&w.verbose, "verbose", false, "say how long the lock took, or why it was not taken")
	addFlockFlags(flags)
	cmd.PreRunE = func(*cobra.Command, []string) error {
		w.bounded = flags.Changed("wait")
		return refuseFlockFlags(flags)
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
	deadline := began.Add(w.wait.Duration)
	defer func() {
		if err == nil {
			w.tell(fmt.Sprintf("getting lock took %.6f seconds", time.Since(began).Seconds()))
		}
	}()

	// Acquire alone would ride out a wrong endpoint for ever. And the first attempt is not under the deadline, or a
	// short wait could fail to take a free lock.
	lock, err = client.TryAcquire(ctx, name)
	held, ok := errors.AsType[*etcdlock.HeldError](err)
	if !ok || w.nonblock || w.bounded && time.Until(deadline) <= 0 {
		return lock, err
	}
	if message := fmt.Sprintf("waiting for %q, held by %q with token %d", name, held.Holder, held.Token); w.verbose {
		w.tell(message)
	} else if term.IsTerminal(int(os.Stderr.Fd())) {
		say(message)
	}
	if w.bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	// A wait may be too short for a second answer. That is no outage, and the first answer stands.
	short := w.bounded && time.Until(deadline) < time.Since(began)+time.Second
	lock, err = client.Acquire(ctx, name)
	if short && errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, etcdlock.ErrHeld) {
		return nil, held
	}
	if held, ok := errors.AsType[*etcdlock.HeldError](err); ok && !errors.Is(err, context.Canceled) {
		return nil, held // without the "context deadline exceeded"
	}
	return lock, err
}
