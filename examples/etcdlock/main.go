// Etcdlock is flock(1) for a cluster: it runs a command under a lock in etcd, and stops the command before the lock
// can pass to anyone else. It also takes, renews, releases and shows locks for scripts and operators.
//
//	etcdlock run -n nightly-backup ./backup.sh
//
// The manual is docs/cli.md. acquire.go, status.go and watch.go are plain uses of the library, and run_unix.go shows
// how to stop work that cannot watch a context. What is not about locks is in internal/. The program uses only the
// library's exported API, so this folder can be copied.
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

// A runner does a command's work, given the arguments that were not flags.
type runner func(args []string) error

var commands = []struct {
	use, help   string
	least, most int                                    // arguments; -1 for any number
	setUp       func(*settings, *pflag.FlagSet) runner // adds the command's own flags
}{
	{"run [flags] NAME {[--] COMMAND [ARG...] | -c SCRIPT}", runHelp, 0, -1, runCommand},
	{"acquire [flags] NAME", acquireHelp, 1, 1, acquireCommand},
	{"renew [flags] NAME TOKEN", renewHelp, 1, 2, renewCommand}, // These two explain a missing token themselves.
	{"release [flags] NAME TOKEN", releaseHelp, 1, 2, releaseCommand},
	{"status [flags] NAME", statusHelp, 1, 1, statusCommand},
	{"list [flags] [PREFIX]", listHelp, 0, 1, listCommand},
	{"watch [flags] NAME", watchHelp, 1, 1, watchCommand},
	{"check [flags]", checkHelp, 0, 0, checkCommand},
}

func main() {
	supervise.ServeIfGuard()
	// A reader that has gone must not end us with a lock held, or hide the exit code. The job would inherit Ignore.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	if err := newRoot().Execute(); err != nil {
		exit := classify(err)
		if exit.cause != nil {
			say("%v", exit.cause)
		}
		supervise.Exit(exit.code)
	}
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:     "etcdlock COMMAND [flags] [ARG...]",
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
	root.SetHelpTemplate(helpTemplate)
	s := newSettings(root.PersistentFlags())
	root.AddCommand(&cobra.Command{Use: "connection", Long: connectionHelp + root.PersistentFlags().FlagUsagesWrapped(100)})
	root.PersistentFlags().BoolP("help", "h", false, "") // cobra's own would take a line of each command's help
	for _, c := range commands {
		cmd := &cobra.Command{Use: c.use, Long: c.help}
		run := c.setUp(s, cmd.Flags())
		cmd.RunE = func(_ *cobra.Command, args []string) error {
			if len(args) < c.least || c.most >= 0 && len(args) > c.most {
				return usage("usage: %s", cmd.UseLine())
			}
			s.command, s.args = cmd, args
			return run(args)
		}
		root.AddCommand(cmd)
	}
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
