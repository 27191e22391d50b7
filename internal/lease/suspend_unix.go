//go:build linux || darwin

package lease

import (
	"time"

	"golang.org/x/sys/unix"
)

// suspended is a variable so that a test can suspend the machine.
var suspended = func() time.Duration {
	var sinceBoot, awake unix.Timespec
	if unix.ClockGettime(bootClock, &sinceBoot) != nil || unix.ClockGettime(awakeClock, &awake) != nil {
		return 0
	}
	return time.Duration(sinceBoot.Nano() - awake.Nano())
}
