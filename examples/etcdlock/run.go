package main

import (
	"cmp"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/timeflag"
)

// runOptions is a run's command line, once it has been checked.
type runOptions struct {
	name               string
	command            []string
	waiting            *waiting
	atLeast, killAfter timeflag.Value
}

func runCommand(s *settings, flags *pflag.FlagSet) runner {
	flags.SetInterspersed(false) // what follows NAME is the job's
	o := runOptions{waiting: newWaiting(s, flags, os.Stdout)}
	flags.StringVar(&s.locks.Holder, "holder", "", "the holder's `NAME` (default hostname:pid)")
	conflict := flags.IntP("conflict-exit-code", "E", exitHeld, "`CODE` for a held lock; 0 is quiet")
	flags.Var(&o.atLeast, "at-least", "keep the lock, and do not exit, for this long")
	flags.Var(&o.killAfter, "kill-after", "the time from TERM to KILL")

	return func(args []string) (err error) {
		o.command, err = jobCommand(args, s.command.UseLine())
		if err := cmp.Or(o.waiting.check(flags), err); err != nil {
			return err
		}
		if o.name = args[0]; !flags.Changed("note") {
			o.waiting.note = defaultNote(o.command[0])
		}
		if *conflict < 0 || *conflict > 255 {
			return usage("--conflict-exit-code is %d; want 0 to 255", *conflict)
		}

		// A renewal is good for 9/10 of the TTL, and TERM goes killAfter before that ends. Run renews after 1/5, more
		// often than the library would, to win that time back: the next renewal has half of the TTL to succeed in by
		// default, and never less than a fifth.
		ttl := s.ttl.Duration
		if !flags.Changed("kill-after") {
			o.killAfter.Duration = min(2*time.Second, ttl/5)
		} else if o.killAfter.Duration > ttl/2 {
			return usage("--kill-after %v leaves no time to renew a lease of %v; want a --ttl at least twice as long",
				o.killAfter.Duration, ttl)
		}
		s.locks.RenewEvery = ttl / 5

		switch err = run(s, o); {
		case !errors.Is(err, etcdlock.ErrHeld):
			return err
		case *conflict == 0 && !o.waiting.verbose: // then a skip is a success, and cron should have nothing to mail
			return nil
		}
		return &exitError{*conflict, err}
	}
}

// jobCommand returns the command that follows NAME in args.
func jobCommand(args []string, useLine string) ([]string, error) {
	switch {
	case len(args) < 2 || len(args) == 2 && args[1] == "--":
		return nil, usage("usage: %s", useLine)
	case args[1] == "--":
		return args[2:], nil
	case args[1] == "-c" || args[1] == "--command":
		if len(args) != 3 {
			return nil, usage("%s takes exactly one argument: put the script in quotes", args[1])
		}
		return []string{cmp.Or(os.Getenv("SHELL"), "/bin/sh"), "-c", args[2]}, nil
	case strings.HasPrefix(args[1], "-"):
		return nil, usage("flags go before NAME; usage: %s", useLine)
	}
	return args[1:], nil
}
