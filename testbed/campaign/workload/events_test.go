package workload

import (
	"slices"
	"testing"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

func TestEachLockNeedsOneGrantedAndOneEndingEvent(t *testing.T) {
	g := etcdlock.Grant{Name: "x", Holder: "a", Token: 1}
	granted := etcdlock.Event{Kind: etcdlock.EventGranted, Grant: g}
	released := etcdlock.Event{Kind: etcdlock.EventReleased, Grant: g, Held: 1}
	lost := etcdlock.Event{Kind: etcdlock.EventLost, Grant: g, Held: 1, Err: etcdlock.ErrLost}
	repeated := etcdlock.Event{Kind: etcdlock.EventLost, Grant: g, Err: etcdlock.ErrLost}
	for name, tt := range map[string]struct {
		events      []etcdlock.Event
		closed, bug bool
	}{
		"released, and again by its grant": {events: []etcdlock.Event{granted, released, repeated}},
		"lost":                             {events: []etcdlock.Event{granted, lost}},
		"closed first":                     {events: []etcdlock.Event{granted}, closed: true},
		"no end":                           {events: []etcdlock.Event{granted}, bug: true},
		"two ends":                         {events: []etcdlock.Event{granted, lost, released}, bug: true},
		"no grant":                         {closed: true, bug: true},
		"two grants":                       {events: []etcdlock.Event{granted, granted, released}, bug: true},
	} {
		memory := history.NewMemory()
		w := &Worker{log: memory.Log("w")}
		c := &client{events: ledger{log: w.log, closing: tt.closed, tallies: map[history.Grant]tally{}}}
		c.granted.Add(1)
		for _, e := range tt.events {
			c.events.onEvent(e)
		}
		c.events.released(history.Grant(g))
		w.checkEvents(c)
		if bug := slices.ContainsFunc(memory.Events(), func(e history.Event) bool { return e.Kind == history.Bug }); bug != tt.bug {
			t.Errorf("%s: got %v", name, memory.Events())
		}
	}
}
