package link

import (
	"context"
	"sync"
	"time"
)

// faults is what is wrong between a link and one member. The proxy acts on cut and delay, the relay on the rest.
type faults struct {
	mu      sync.Mutex
	state   faultState
	changed chan struct{}
}

type faultState struct {
	cut     bool
	delay   time.Duration
	losing  chan struct{} // not nil while replies are lost; Heal closes it
	holding bool
	held    []*heldRequest
	caught  int
}

// heldRequest is a request that waits in the relay for Heal.
type heldRequest struct {
	since    time.Time
	release  chan struct{}
	answered <-chan struct{}
}

func newFaults() *faults { return &faults{changed: make(chan struct{})} }

func (f *faults) get() (state faultState, changed <-chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.state, f.changed
}

func (f *faults) update(change func(*faultState)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change(&f.state)
	close(f.changed)
	f.changed = make(chan struct{})
}

// awaitPassage waits until bytes sent at the given time may arrive, and reports false if ctx ends first.
func (f *faults) awaitPassage(ctx context.Context, sent time.Time) bool {
	for {
		state, changed := f.get()
		var due <-chan time.Time
		if !state.cut {
			wait := time.Until(sent.Add(state.delay))
			if wait <= 0 {
				return true
			}
			due = time.After(wait)
		}
		select {
		case <-due:
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}
