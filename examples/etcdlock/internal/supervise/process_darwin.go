package supervise

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const clockThroughSleep = unix.CLOCK_MONOTONIC_RAW

func ownExecutable() (string, error) { return os.Executable() }

func jobAttr() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

// adoptOrphans has nothing to do: launchd reaps them.
func adoptOrphans() {}

// survivors knows nothing here, so the job is its process group, and is over when that is empty.
func survivors(int, bool) remains { return remains{inGroup: true} }
