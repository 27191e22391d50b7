package lease

import "golang.org/x/sys/unix"

const bootClock, awakeClock = unix.CLOCK_MONOTONIC_RAW, unix.CLOCK_UPTIME_RAW
