package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/checkup"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/supervise"
)

func checkCommand(s *settings, _ *pflag.FlagSet) runner {
	return func([]string) error {
		if err := s.load(); err != nil {
			return err
		}
		var failed, unprinted error
		c := checkup.Checkup{Etcd: s.etcd, Locks: s.locks, Folder: s.folder()}
		c.Report = func(level checkup.Level, format string, args ...any) {
			if level == checkup.Fail {
				failed = &exitError{exitUnfit, errors.New("this etcd is not fit to keep locks; see the lines with FAIL")}
			}
			_, unprinted = fmt.Printf("%-9s  %s\n", level, printable(fmt.Sprintf(format, args...)))
		}
		shutdown := supervise.ShutdownContext()
		start, cancel := within(shutdown, s.etcd.DialTimeout.Duration)
		defer cancel()
		err := c.Run(shutdown, start)
		return cmp.Or(context.Cause(shutdown), failed, err, unprinted)
	}
}
