package history

import (
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Time is a reading of a run's [Clock]. It is above zero.
type Time int64

// Add returns t+d.
func (t Time) Add(d time.Duration) Time { return t + Time(d) }

// Sub returns t-u.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t - u) }

func (t Time) String() string { return fmt.Sprintf("%.3f", time.Duration(t).Seconds()) }

// A Clock times all the logs of a run.
type Clock interface {
	Now() Time
	// TimeOf converts a time that this process made.
	TimeOf(time.Time) Time
}

// monotonic is CLOCK_MONOTONIC, which all processes on a machine share, and which runs on for a frozen one.
type monotonic struct{}

func (monotonic) Now() Time {
	var ts unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts); err != nil {
		panic(err)
	}
	return Time(ts.Nano())
}

func (m monotonic) TimeOf(t time.Time) Time {
	for {
		before, now, after := m.Now(), time.Now(), m.Now()
		if after.Sub(before) < time.Millisecond { // else a pause came between the readings
			return before.Add(t.Sub(now))
		}
	}
}

// A processClock follows package time. Fake time stands still while goroutines run, so each reading is at least a
// nanosecond after the last, which keeps the order of events.
type processClock struct {
	zero time.Time

	mu   sync.Mutex
	last Time
}

func (c *processClock) Now() Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.last = max(c.last+1, c.TimeOf(time.Now()))
	return c.last
}

func (c *processClock) TimeOf(t time.Time) Time { return Time(t.Sub(c.zero)) }
