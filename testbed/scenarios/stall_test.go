package scenarios

import (
	"sync"
	"time"
)

// meterStalls adds up the time for which the machine does not run this process, until stop is called.
func meterStalls() (stop func() time.Duration) {
	const beat, gap = 10 * time.Millisecond, 100 * time.Millisecond
	done, total := make(chan struct{}), make(chan time.Duration)
	go func() {
		var stalled time.Duration
		for last, running := time.Now(), true; running; {
			select {
			case <-done:
				running = false
			case <-time.After(beat):
			}
			now := time.Now()
			if now.Sub(last) > gap {
				stalled += now.Sub(last)
			}
			last = now
		}
		total <- stalled
	}()
	return sync.OnceValue(func() time.Duration {
		close(done)
		return <-total
	})
}
