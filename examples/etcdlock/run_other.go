//go:build !linux && !darwin

package main

import "github.com/etcdlock/etcdlock"

func run(*settings, etcdlock.Config, runOptions) error {
	return usage("run needs the process groups of Linux or macOS to stop a job; acquire, renew and release work here")
}
