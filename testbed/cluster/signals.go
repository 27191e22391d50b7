package cluster

import (
	"context"
	"os"
	"os/signal"
	"syscall"
)

// UntilStopped returns a context that ends when the program is asked to stop. It catches the signals that would end a
// program before it has closed its clusters, and so leave their data behind.
func UntilStopped() (context.Context, context.CancelFunc) {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // Ctrl-C ends a `| tee` first
	stoppers := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		stoppers = append(stoppers, syscall.SIGHUP)
	}
	return signal.NotifyContext(context.Background(), stoppers...)
}
