package history

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// Time is a reading of CLOCK_MONOTONIC, which all processes on a machine share, and which runs on for a frozen one.
type Time int64

// Now reads the clock.
func Now() Time {
	var ts unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts); err != nil {
		panic(err)
	}
	return Time(ts.Nano())
}

// TimeOf converts a time that this process made.
func TimeOf(t time.Time) Time {
	for {
		before, now, after := Now(), time.Now(), Now()
		if after.Sub(before) < time.Millisecond { // else a pause came between the readings
			return before.Add(t.Sub(now))
		}
	}
}

// Add returns t+d.
func (t Time) Add(d time.Duration) Time { return t + Time(d) }

// Sub returns t-u.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t - u) }

func (t Time) String() string { return fmt.Sprintf("%.3f", time.Duration(t).Seconds()) }
