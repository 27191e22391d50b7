package main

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

// shutdownContext ends at the first shutdown signal, with the exit code for it as its cause.
func shutdownContext() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	notify(signals, shutdownSignals...)
	go func() { cancel(&exitError{code: killedBy((<-signals).(syscall.Signal))}) }()
	return ctx
}
