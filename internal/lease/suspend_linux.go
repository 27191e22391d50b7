package lease

import "golang.org/x/sys/unix"

const bootClock, awakeClock = unix.CLOCK_BOOTTIME, unix.CLOCK_MONOTONIC
