// Etcdlock is flock(1) for a cluster: it runs a command under a lock in etcd, and stops the command before the lock
// can pass to anyone else. It also takes, renews, releases and shows locks for scripts and operators.
//
//	etcdlock run -n nightly-backup ./backup.sh
//
// The manual is docs/cli.md. Each command has a file here: acquire.go, status.go and watch.go are plain uses of the
// library, and run_unix.go shows how to stop work that cannot watch a context. What is not about locks is in internal/.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/supervise"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/timeflag"
)

func main() {
	supervise.ServeIfGuard()
	// A reader that has gone must not end us with a lock held, or hide the exit code. The job would inherit Ignore.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	err := newRoot().Execute()
	if err == nil {
		return
	}
	exit := classify(err)
	if exit.cause != nil {
		say(exit.cause.Error())
	}
	supervise.Exit(exit.code)
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:     "etcdlock",
		Long:    rootHelp,
		Version: "(unknown)",
		Args:    cobra.ArbitraryArgs,
		RunE: func(*cobra.Command, []string) error {
			return usage("want run, acquire, renew, release, status, list, watch or check; see etcdlock --help")
		},
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		root.Version = info.Main.Version
	}
	root.Flags().BoolP("version", "V", false, "print the version") // cobra's own would also take -v
	root.SetFlagErrorFunc(flagError)
	s := newSettings(root.PersistentFlags())
	root.PersistentPreRun = func(_ *cobra.Command, args []string) { s.args = args }
	root.AddCommand(runCommand(s), acquireCommand(s), renewCommand(s), releaseCommand(s),
		statusCommand(s), listCommand(s), watchCommand(s), checkCommand(s))
	return root
}

// flagError rewords those of pflag's errors that quote an argument, which a slip such as -password=secret would
// turn into a password in a log.
func flagError(cmd *cobra.Command, err error) error {
	problem := "malformed flag"
	if e, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		problem = "bad value for --" + e.GetFlag().Name
		if errors.Is(err, timeflag.ErrSyntax) || errors.Is(err, errClusterID) {
			problem += ": " + e.Unwrap().Error()
		}
	} else if e, ok := errors.AsType[*pflag.NotExistError](err); ok {
		problem = "unknown flag --" + e.GetSpecifiedName()
		if group := e.GetSpecifiedShortnames(); group != "" {
			problem = fmt.Sprintf("unknown flag -%.1s", group)
		}
	} else if _, ok := errors.AsType[*pflag.ValueRequiredError](err); ok {
		problem = err.Error()
	}
	return usage("%s; see %s --help", problem, cmd.CommandPath())
}

func exactArgs(n int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != n {
			return usage("usage: %s", cmd.UseLine())
		}
		return nil
	}
}
