//go:build linux || darwin

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/etcdlock/etcdlock"
)

// forwardedSignals are passed on to the job's process group.
var forwardedSignals = append([]os.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGWINCH},
	shutdownSignals...)

// wrapper is the process that the user started. It holds the lock, and tells the guard how long the job may run.
type wrapper struct {
	runOptions
	lock     *etcdlock.Lock
	guard    *guard
	renewed  chan struct{}
	signals  chan os.Signal
	shutdown context.Context
}

func run(s *settings, cfg etcdlock.Config, o runOptions) error {
	w := &wrapper{runOptions: o, renewed: make(chan struct{}, 1), signals: make(chan os.Signal, 32)}
	cfg.OnEvent = func(e etcdlock.Event) {
		if e.Kind == etcdlock.EventRenewed {
			select {
			case w.renewed <- struct{}{}:
			default:
			}
		}
	}
	return s.withClient(cfg, func(ctx context.Context, client *etcdlock.Client) (err error) {
		w.shutdown = ctx
		notify(w.signals, shutdownSignals...)
		// Started first, the guard costs no time under the lock, and is the same program even after a long wait.
		if w.guard, err = startGuard(); err != nil {
			return fmt.Errorf("cannot start the job's guard: %w", err)
		}
		defer w.guard.close()
		if w.lock, err = w.patience.acquire(ctx, client, w.name); err != nil {
			return err
		}
		return w.runLocked(client)
	})
}

func (w *wrapper) runLocked(client *etcdlock.Client) error {
	granted := time.Now()
	notify(w.signals, forwardedSignals...)
	notify(w.signals, syscall.SIGTSTP, syscall.SIGCONT)
	end, err := w.supervise()
	if err != nil {
		return err // nobody saw the job die, so the record is left to its lease
	}

	ctx, held := context.WithoutCancel(w.shutdown), w.lock.Err() == nil
	if held && end.Expired {
		// A release would only hold up the exit, waiting for an etcd that is away to end a lease that is nearly over.
		return fmt.Errorf("%q: %w: it was not renewed in time", w.name, etcdlock.ErrLost)
	}
	// A lock can be gone a moment before the news comes, so etcd is asked whether it covered the job: by the release,
	// or by a renewal if the release is not yet due.
	until := granted.Add(w.atLeast.Duration)
	lingers := held && end.Started && time.Now().Before(until)
	if lingers {
		if _, err := client.Renew(ctx, w.lock.Grant()); errors.Is(err, etcdlock.ErrLost) {
			return err
		}
		w.linger(until)
	}

	switch err := w.lock.Release(ctx); {
	case errors.Is(err, etcdlock.ErrLost) && !lingers:
		return err
	case end.Problem != "":
		return &exitError{end.Code, errors.New(end.Problem)}
	case err != nil && end.Started: // the job ran under the lock to its end, and another code would invite a second run
		return &exitError{end.Code, fmt.Errorf("%w (after the job had ended)", err)}
	}
	return &exitError{code: end.Code}
}

// supervise has the guard run the job, and returns when all of the job is gone.
func (w *wrapper) supervise() (report, error) {
	if w.shutdown.Err() != nil {
		return report{Code: classify(context.Cause(w.shutdown)).code}, nil
	}
	grant := w.lock.Grant()
	w.guard.send(order{Deadline: w.deadline(), Start: &jobSpec{
		Command:   w.command,
		KillAfter: w.killAfter.Duration,
		Env: map[string]string{
			"ETCDLOCK_NAME": grant.Name, "ETCDLOCK_HOLDER": grant.Holder, "ETCDLOCK_TOKEN": grant.Token.String(),
		},
	}})

	group, ended := 0, w.lock.Context().Done()
	for {
		select {
		case <-w.renewed:
			w.guard.send(order{Deadline: w.deadline()})
		case <-ended:
			ended = nil
			w.guard.send(order{Stop: true})
		case sig := <-w.signals:
			w.guard.send(order{Signal: sig.(syscall.Signal)})
			if sig == syscall.SIGTSTP {
				suspend()
				w.guard.send(order{Signal: syscall.SIGCONT})
			}
		case r, ok := <-w.guard.reports:
			if !ok {
				if group != 0 {
					kill(-group, syscall.SIGKILL)
				}
				return r, errors.New("the job's guard died, so the job was killed; the lock ends with its lease")
			}
			if r.Done {
				return r, nil
			}
			group = r.Group
		}
	}
}

// deadline is the lock's ValidUntil on the clock that the guard shares, or zero once the lock has ended. Whatever
// pause falls between these lines makes it earlier, and never later.
func (w *wrapper) deadline() time.Duration {
	now, until := sharedClock(), w.lock.ValidUntil()
	if w.lock.Err() != nil {
		return 0
	}
	// Go's monotonic clock stands still while the machine sleeps. Round strips it, and leaves the wall clock.
	return now + min(time.Until(until), time.Until(until.Round(0)))
}

// linger keeps the lock until the given time, a shutdown or a loss.
func (w *wrapper) linger(until time.Time) {
	for over := time.After(time.Until(until)); ; {
		select {
		case sig := <-w.signals:
			if sig == syscall.SIGTSTP {
				suspend()
			}
			continue
		case <-w.shutdown.Done():
		case <-over:
		case <-w.lock.Context().Done():
		}
		return
	}
}
