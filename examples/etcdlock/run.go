package main

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/etcdlock/etcdlock"
)

// runOptions is a run's command line, once it has been checked.
type runOptions struct {
	name               string
	command            []string
	patience           *patience
	atLeast, killAfter duration
}

func runCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:                   "run [flags] NAME [--] COMMAND [ARG...]",
		Short:                 "Run a command under a lock, and stop it if the lock is lost",
		DisableFlagsInUseLine: true,
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows NAME is the job's
	o := runOptions{patience: newPatience(cmd)}
	conflict := flags.IntP("conflict-exit-code", "E", exitHeld, "exit with `CODE`, 0 to 255, if the lock is held")
	flags.Var(&o.atLeast, "at-least", "keep the lock this long even if the command ends sooner")
	flags.Var(&o.killAfter, "kill-after", "the time from TERM to KILL (default 2s, or a fifth of --ttl if that is less)")

	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if len(args) < 2 || len(args) == 2 && args[1] == "--" {
			return usage("usage: %s", cmd.UseLine())
		}
		o.name, o.command = args[0], args[1:]
		if o.command[0] == "--" {
			o.command = o.command[1:]
		} else if isFlag(o.command[0]) {
			return usage("flags go before NAME; usage: %s", cmd.UseLine())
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

		err := run(s, etcdlock.Config{RenewEvery: ttl / 5}, o)
		switch {
		case !errors.Is(err, etcdlock.ErrHeld):
			return err
		case *conflict == 0: // then a skip is a success, and cron should have nothing to mail
			return nil
		}
		return &exitError{*conflict, err}
	}
	return cmd
}
