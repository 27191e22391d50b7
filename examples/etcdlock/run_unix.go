//go:build linux || darwin

package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/supervise"
)

// run takes the lock, has a guard run the job for as long as the lock is good, and releases it.
func run(s *settings, o runOptions) error {
	renewed := make(chan struct{}, 1)
	s.locks.OnEvent = func(e etcdlock.Event) {
		if e.Kind == etcdlock.EventRenewed {
			select {
			case renewed <- struct{}{}:
			default:
			}
		}
	}
	return s.withClient(func(ctx context.Context, client *etcdlock.Client) error {
		// Started first, the guard costs no time under the lock, and is the same program even after a long wait.
		guard, err := supervise.Start(ctx)
		if err != nil {
			return fmt.Errorf("cannot start the job's guard: %w", err)
		}
		defer guard.Close()
		lock, err := o.waiting.acquire(ctx, client, o.name)
		if err != nil {
			return err
		}
		until, grant := time.Now().Add(o.atLeast.Duration), lock.Grant()
		o.waiting.tell("executing %s", o.command[0])
		end, err := guard.Run(supervise.Job{Command: o.command, KillAfter: o.killAfter.Duration, Env: map[string]string{
			"ETCDLOCK_NAME": grant.Name, "ETCDLOCK_HOLDER": grant.Holder, "ETCDLOCK_TOKEN": grant.Token.String(),
		}}, lock, renewed)
		if err != nil {
			return fmt.Errorf("%w; the lock ends with its lease", err) // Nobody saw the job die, so there is no release.
		}

		if end.Leftovers {
			say("%q exited and left processes behind, which were stopped; end a script with wait", o.command[0])
		}
		held := lock.Err() == nil
		if held && end.Expired {
			// A release would only hold up the exit, waiting for an etcd that is away to end a lease that is nearly over.
			return fmt.Errorf("%q: %w: it was not renewed in time", o.name, etcdlock.ErrLost)
		}
		// A lock can be gone a moment before the news comes, so etcd is asked whether it covered the job: by the
		// release, or by a renewal if the release is not yet due.
		lingers := held && end.Started && ctx.Err() == nil && time.Now().Before(until)
		if lingers {
			if _, err := client.Renew(ctx, grant); errors.Is(err, etcdlock.ErrLost) {
				return err
			}
			guard.Linger(lock, until)
		}

		// Whoever sent a shutdown signal, such as timeout(1), is waiting. Then etcd gets only the time for an election.
		releasing, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		context.AfterFunc(ctx, func() { time.AfterFunc(2*answerTime, cancel) })
		if err = lock.Release(releasing); errors.Is(err, context.Canceled) {
			err = fmt.Errorf("release %q: %w", o.name, s.conn.Explain(etcdlock.ErrUnavailable))
		}
		switch {
		case errors.Is(err, etcdlock.ErrLost) && !lingers:
			return err
		case end.Problem != "":
			return &exitError{end.Code, errors.New(end.Problem)}
		case err != nil && end.Started: // The job ran under the lock to its end; another code would invite a second run.
			return &exitError{end.Code, fmt.Errorf("%w (after the job had ended)", err)}
		}
		return &exitError{code: end.Code}
	})
}
