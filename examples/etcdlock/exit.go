package main

import (
	"errors"
	"fmt"
	"syscall"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/supervise"
)

// Scripts depend on these. All but the first are from sysexits.h.
const (
	exitUnfit       = 1
	exitUsage       = 64
	exitUnavailable = 69
	exitOther       = 70
	exitHeld        = 75
	exitLost        = 76
	exitDenied      = 77
)

// exitError ends the program with a code. The cause, if there is one, is printed.
type exitError struct {
	code  int
	cause error
}

func (e *exitError) Error() string { return fmt.Sprint(e.cause) }

func usage(format string, args ...any) error {
	return &exitError{exitUsage, fmt.Errorf(format, args...)}
}

func classify(err error) *exitError {
	if exit, ok := errors.AsType[*exitError](err); ok {
		return exit
	}
	if shutdown, ok := errors.AsType[supervise.Shutdown](err); ok {
		return &exitError{code: supervise.KilledBy(shutdown.Signal)}
	}
	_, misused := errors.AsType[connect.UsageError](err)
	code := exitOther
	switch {
	case misused, errors.Is(err, etcdlock.ErrInvalid):
		code = exitUsage
	case errors.Is(err, etcdlock.ErrLost): // first, because an outage can be the reason for a loss
		code = exitLost
	case errors.Is(err, etcdlock.ErrWrongCluster): // no outage, even if the other endpoints are silent
	case errors.Is(err, etcdlock.ErrUnavailable):
		code = exitUnavailable
	case errors.Is(err, etcdlock.ErrHeld):
		code = exitHeld
	case errors.Is(err, rpctypes.ErrUserEmpty):
		code, err = exitDenied, fmt.Errorf("%w; this etcd wants --user", err)
	case connect.Denied(err):
		code = exitDenied
	case errors.Is(err, syscall.EPIPE): // as in "list | head -1"
		code, err = supervise.KilledBy(syscall.SIGPIPE), nil
	}
	return &exitError{code, err}
}
