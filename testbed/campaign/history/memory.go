package history

import (
	"slices"
	"sync"
	"time"
)

// A Memory is the history of a run inside one process, whose time may be fake.
type Memory struct {
	clock processClock

	mu     sync.Mutex
	events []Event
}

// NewMemory starts a history, with its clock at one second.
func NewMemory() *Memory {
	return &Memory{clock: processClock{zero: time.Now().Add(-time.Second)}}
}

// Log returns the log of what stands for a process. Once it is closed it drops events, as if the process had died.
func (m *Memory) Log(process string) *Log {
	closed := false
	return &Log{
		Clock: &m.clock,
		add: func(e Event) {
			m.mu.Lock()
			defer m.mu.Unlock()
			if !closed {
				e.At, e.Process = m.clock.Now(), process
				m.events = append(m.events, e)
			}
		},
		close: func() error {
			m.mu.Lock()
			defer m.mu.Unlock()
			closed = true
			return nil
		},
	}
}

// Events returns the events so far, in order of time.
func (m *Memory) Events() []Event {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.events)
}
