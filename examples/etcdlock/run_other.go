//go:build !linux && !darwin

package main

func run(*settings, runOptions) error {
	return usage("run needs the process groups of Linux or macOS to stop a job; acquire, renew and release work here")
}
