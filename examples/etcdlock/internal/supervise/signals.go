package supervise

import (
	"context"
	"os"
	"os/signal"
	"syscall"
)

// shutdownSignals end a wait, and after one of them no job starts.
var shutdownSignals = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM}

// notify is signal.Notify for the signals that were not ignored at the start. Catching an ignored one would undo
// nohup, for the job too.
func notify(c chan<- os.Signal, signals ...os.Signal) {
	for _, sig := range signals {
		if !signal.Ignored(sig) {
			signal.Notify(c, sig)
		}
	}
}

// Shutdown is the signal that asked the program to end.
type Shutdown struct{ Signal syscall.Signal }

func (s Shutdown) Error() string { return s.Signal.String() }

// ShutdownContext ends at the first shutdown signal, with a [Shutdown] as its cause.
func ShutdownContext() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	notify(signals, shutdownSignals...)
	go func() { cancel(Shutdown{(<-signals).(syscall.Signal)}) }()
	return ctx
}
