package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/checkup"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/supervise"
)

func checkCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check [flags]",
		Short: "Test whether etcd is fit to keep locks",
		Long:  checkHelp,
		Args:  exactArgs(0),
	}
	cmd.RunE = func(*cobra.Command, []string) error {
		if err := s.load(); err != nil {
			return err
		}
		shutdown := supervise.ShutdownContext()
		start, cancel := within(shutdown, s.etcd.DialTimeout.Duration)
		defer cancel()
		endpoints, err := s.etcd.Endpoints(start)
		if err != nil {
			return cmp.Or(context.Cause(shutdown), err)
		}
		var failed, unprinted error
		c := checkup.Checkup{Etcd: s.etcd, Endpoints: endpoints, Locks: s.complete(etcdlock.Config{})}
		c.Report = func(level checkup.Level, finding string) {
			if level == checkup.Fail {
				failed = &exitError{exitUnfit, errors.New("this etcd is not fit to keep locks; see the lines with FAIL")}
			}
			_, unprinted = fmt.Printf("%-9s  %s\n", level, printable(finding))
		}
		err = c.Run(shutdown, start)
		return cmp.Or(context.Cause(shutdown), failed, err, unprinted)
	}
	return cmd
}
