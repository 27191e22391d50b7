package compat

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// A turn is one holder's work under the contended name.
type turn struct{ token, began, ended int64 }

// A contender is a service whose Clients all want one name.
type contender struct {
	user
	process process
	count   atomic.Int64
	turns   []turn
}

func (c *contender) readTurns() {
	for {
		var t turn
		if _, err := fmt.Fscanln(c.process.output, &t.token, &t.began, &t.ended); err != nil {
			return // The service's exit code tells whether it failed.
		}
		c.turns = append(c.turns, t)
		c.count.Add(1)
	}
}

// This is a rolling deployment of a service. It is not parallel, since it times the hand-overs.
func TestMixedFleetHasOneHolderAndNoStall(t *testing.T) {
	const (
		// A waiter that has gone may delay a free name by about a second.
		longestIdle = 2 * time.Second
		turnsEach   = 20
		shortestRun = 12 * time.Second // Every lease is renewed, and every backoff reaches its limit.
	)
	old := released[len(released)-1]
	var (
		fleet   []*contender
		readers sync.WaitGroup
	)
	for _, v := range []version{old, today, old, today} {
		c := &contender{user: user{t, v}}
		c.process = c.startService("contend")
		readers.Go(c.readTurns)
		fleet = append(fleet, c)
	}

	starved := func(c *contender) bool { return c.count.Load() < turnsEach }
	began := time.Now()
	for time.Since(began) < shortestRun || slices.ContainsFunc(fleet, starved) && time.Since(began) < time.Minute {
		// Whatever a waiter leaves in etcd is no lock to the released version.
		for _, r := range fleet[0].list() {
			if r.Name != "contended" {
				t.Errorf("%s lists %+v", old.name, r)
			}
		}
		time.Sleep(500 * time.Millisecond)
	}
	stopped := time.Now()
	for _, c := range fleet {
		must(t, c.process.input.Close())
	}
	readers.Wait()

	var turns []turn
	for _, c := range fleet {
		t.Logf("a service of %s had %d turns in %v", c.name, len(c.turns), stopped.Sub(began).Round(time.Second))
		if code := exitCode(t, c.process.Wait()); code != 0 || starved(c) {
			t.Fatalf("that service ended with %d; want 0, after %d turns or more", code, turnsEach)
		}
		turns = append(turns, c.turns...)
	}
	slices.SortFunc(turns, func(a, b turn) int { return cmp.Compare(a.token, b.token) })
	idle := stopped.UnixNano() - turns[len(turns)-1].ended
	for i, next := range turns[1:] {
		if last := turns[i]; next.token == last.token || next.began < last.ended {
			t.Errorf("two holders: %+v and %+v", last, next)
		}
		idle = max(idle, next.began-turns[i].ended)
	}
	t.Logf("the name was idle for %v at most", time.Duration(idle))
	if time.Duration(idle) > longestIdle {
		t.Errorf("the fleet stalled; want the name idle for %v at most", longestIdle)
	}
}
