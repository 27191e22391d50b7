package main

import (
	"cmp"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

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

func runCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:                   "run [flags] NAME {[--] COMMAND [ARG...] | -c SCRIPT}",
		Short:                 "Run a command under a lock, and stop it if the lock is lost",
		Long:                  runHelp,
		DisableFlagsInUseLine: true,
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows NAME is the job's
	o := runOptions{waiting: newWaiting(cmd, os.Stdout)}
	conflict := flags.IntP("conflict-exit-code", "E", exitHeld,
		"exit with `CODE`, 0 to 255, if the lock is held; with 0, also print nothing")
	flags.Var(&o.atLeast, "at-least", "keep the lock, and do not exit, until this long after the grant, even if the job fails")
	flags.Var(&o.killAfter, "kill-after",
		"the time from TERM to KILL, up to half of --ttl (default 2s, or a fifth of --ttl if that is less)")

	cmd.RunE = func(_ *cobra.Command, args []string) (err error) {
		if o.command, err = jobCommand(args, cmd.UseLine()); err != nil {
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

		err = run(s, etcdlock.Config{RenewEvery: ttl / 5}, o)
		switch {
		case !errors.Is(err, etcdlock.ErrHeld):
			return err
		case *conflict == 0 && !o.waiting.verbose: // then a skip is a success, and cron should have nothing to mail
			return nil
		}
		return &exitError{*conflict, err}
	}
	return cmd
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
