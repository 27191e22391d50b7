package workload

import (
	"sync"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// A ledger counts what one Client's OnEvent was told of each grant.
type ledger struct {
	log *history.Log

	mu      sync.Mutex
	closing bool
	tallies map[history.Grant]tally
}

type tally struct {
	granted  int
	ends     int  // with those of Client.Renew and Client.Release
	lockEnds int  // those with a time held, which only a Lock's have
	released bool // by its Lock, while the Client was open
}

func (l *ledger) onEvent(e etcdlock.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	g := history.Grant(e.Grant)
	t := l.tallies[g]
	switch e.Kind {
	case etcdlock.EventGranted:
		t.granted++
	case etcdlock.EventReleased, etcdlock.EventLost:
		if t.ends++; e.Held == 0 {
			break
		}
		if t.lockEnds++; e.Kind == etcdlock.EventLost {
			l.log.Add(history.Event{Kind: history.Loss, Grant: g, Detail: e.Err.Error()})
		}
	default:
		return
	}
	l.tallies[g] = t
}

// released notes that the release of a Lock has returned, so that its ending event is due.
func (l *ledger) released(grants ...history.Grant) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, g := range grants {
		t := l.tallies[g]
		t.released = !l.closing
		l.tallies[g] = t
	}
}

func (l *ledger) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closing = true
}

// checkEvents requires of a closed Client one granted and one ending event for each lock.
func (w *Worker) checkEvents(c *client) {
	c.events.mu.Lock()
	defer c.events.mu.Unlock()
	var granted int64
	for g, t := range c.events.tallies {
		granted += int64(t.granted)
		if t.granted > 1 || t.lockEnds > t.granted || t.released && t.ends == 0 {
			w.bugf("the events of %v were %+v", g, t)
		}
	}
	if granted != c.granted.Load() {
		w.bugf("%d grants had %d granted events", c.granted.Load(), granted)
	}
}
