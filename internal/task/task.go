// Package task has the goroutines that a Close waits for, and the pauses that they make.
package task

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// A Group counts calls and goroutines. Unlike a WaitGroup it may grow from zero during Wait, and afterwards, as it does
// when a lock is released after Close. Its zero value is ready.
type Group struct {
	mu    sync.Mutex
	count int
	idle  sync.Cond
}

// Add changes the count.
func (g *Group) Add(n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.count += n; g.count == 0 {
		g.idle.Broadcast()
	}
}

// Go runs task on a goroutine that is counted.
func (g *Group) Go(task func()) {
	g.Add(1)
	go func() {
		defer g.Add(-1)
		task()
	}()
}

// Wait returns when the count is zero.
func (g *Group) Wait() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.idle.L == nil {
		g.idle.L = &g.mu
	}
	for g.count > 0 {
		g.idle.Wait()
	}
}

// Backoff returns jittered pauses that grow from first to most, and never stop.
func Backoff(first, most time.Duration) *backoff.ExponentialBackOff {
	return backoff.NewExponentialBackOff(backoff.WithInitialInterval(first), backoff.WithMaxInterval(most),
		backoff.WithMultiplier(2), backoff.WithMaxElapsedTime(0))
}

// Jitter returns from half of d to one and a half times d.
func Jitter(d time.Duration) time.Duration { return d/2 + rand.N(d) }

// Sleep reports whether d passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// Poke sends on a channel, unless its buffer is full. It reports whether it sent.
func Poke(c chan<- struct{}) bool {
	select {
	case c <- struct{}{}:
		return true
	default:
		return false
	}
}

// Await reports whether done was closed within d, and before ctx ended.
func Await(ctx context.Context, done <-chan struct{}, d time.Duration) bool {
	select {
	case <-done:
		return true
	default:
	}
	select {
	case <-done:
		return true
	case <-time.After(d):
	case <-ctx.Done():
	}
	return false
}
