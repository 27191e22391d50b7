package main

import (
	"context"
	"sync"
	"time"
)

// A pulse knows whether the process has been running. For a moment after a pause, a context whose timer is overdue has
// not ended yet. The library promises nothing for that moment, so it is not taken for a belief.
type pulse struct {
	mu          sync.Mutex
	last, since time.Time
}

const (
	beat   = 25 * time.Millisecond
	steady = 4 * beat
)

func (p *pulse) run(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(beat) {
		p.mu.Lock()
		now := time.Now()
		if now.Sub(p.last) > steady {
			p.since = now
		}
		p.last = now
		p.mu.Unlock()
	}
}

func (p *pulse) running() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Since(p.last) < steady && p.last.Sub(p.since) > steady
}
