//go:build linux || darwin

package main

import (
	"errors"

	"golang.org/x/sys/unix"
)

// awaitNoReader blocks until nobody is left to read stdout, or returns false if it cannot tell. Poll reports a broken
// pipe without being asked for any event.
func awaitNoReader() bool {
	stdout := []unix.PollFd{{Fd: int32(unix.Stdout)}}
	for {
		if _, err := unix.Poll(stdout, -1); !errors.Is(err, unix.EINTR) {
			return err == nil && stdout[0].Revents&(unix.POLLERR|unix.POLLHUP) != 0
		}
	}
}
