package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/etcdlock/etcdlock"
)

// patience is how long run and acquire wait for a lock that is held.
type patience struct {
	nonblock, bounded bool
	wait              duration
}

func newPatience(cmd *cobra.Command) *patience {
	p, flags := &patience{}, cmd.Flags()
	flags.BoolVarP(&p.nonblock, "nonblock", "n", false, "fail if the lock is held")
	flags.VarP(&p.wait, "wait", "w", "fail if the lock is still held after this long")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if p.bounded = flags.Changed("wait"); p.bounded && p.nonblock {
			return usage("give --nonblock or --wait, not both")
		}
		return nil
	}
	return p
}

func (p *patience) acquire(ctx context.Context, client *etcdlock.Client, name string) (*etcdlock.Lock, error) {
	began := time.Now()
	deadline := began.Add(p.wait.Duration)

	// Acquire alone would ride out a wrong endpoint for ever. And the first attempt is not under the deadline, or a
	// short wait could fail to take a free lock.
	lock, err := client.TryAcquire(ctx, name)
	held, ok := errors.AsType[*etcdlock.HeldError](err)
	if !ok || p.nonblock || p.bounded && time.Until(deadline) <= 0 {
		return lock, err
	}
	if term.IsTerminal(int(os.Stderr.Fd())) {
		say(fmt.Sprintf("waiting for %q, held by %q with token %d", name, held.Holder, held.Token))
	}
	if p.bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	// A wait may be too short for a second answer. That is no outage, and the first answer stands.
	short := p.bounded && time.Until(deadline) < time.Since(began)+time.Second
	lock, err = client.Acquire(ctx, name)
	if short && errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, etcdlock.ErrHeld) {
		return nil, held
	}
	if held, ok := errors.AsType[*etcdlock.HeldError](err); ok && !errors.Is(err, context.Canceled) {
		return nil, held // without the "context deadline exceeded"
	}
	return lock, err
}
