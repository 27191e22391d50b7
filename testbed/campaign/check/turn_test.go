package check

import (
	"slices"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// serve has a call wait for x, get it with a token, and release it after 100 ms.
func (s *story) serve(from, at int, g history.Grant, call history.Event) {
	call.Names, call.Grant = []string{"x"}, g
	s.put(at, g, first.Token)
	s.callWith(from, at+1, call, history.Event{Outcome: history.OK, Grant: g})
	s.release(at+100, g)
}

func (s *story) hint(at int, revision int64) {
	s.add(at, history.Event{Kind: history.Hint, Grant: history.Grant{Name: "x"}, Lease: 99, Revision: revision})
}

func TestWaitersHaveTheirTurn(t *testing.T) {
	third, acquire := history.Grant{Name: "x", Holder: "c", Token: 30}, history.Event{Op: history.OpAcquire}
	overtake := func(s *story, from int, later history.Event) { // a call that has waited since 200
		s.serve(from, 5010, second, later)
		s.serve(200, 5120, third, acquire)
	}
	for name, tt := range map[string]struct {
		then   func(*story) // after first was granted at 100, and released at 5000
		broken bool
	}{
		"in order":                       {then: func(s *story) { s.serve(200, 5010, second, acquire); s.serve(3000, 5120, third, acquire) }},
		"overtaken":                      {broken: true, then: func(s *story) { overtake(s, 3000, acquire) }},
		"overtaken by one about as old":  {then: func(s *story) { overtake(s, 1600, acquire) }},
		"overtaken by TryAcquire":        {then: func(s *story) { overtake(s, 3000, history.Event{Op: history.OpTryAcquire}) }},
		"overtaken by a call at its end": {then: func(s *story) { overtake(s, 3000, history.Event{Op: history.OpAcquire, Until: ms(5100)}) }},
		"overtaken in trouble":           {then: func(s *story) { overtake(s, 3000, acquire); s.trouble(300, 600) }},
		"overtaken behind a dead runner-up": {then: func(s *story) {
			s.add(140, history.Event{Kind: history.Promise, Process: "dead", Lease: 99})
			s.hint(150, 11)
			overtake(s, 3000, acquire)
		}},
		"overtaken behind a hint that went with its lease": {then: func(s *story) {
			s.hint(150, 11)
			s.add(5005, history.Event{Kind: history.LeaseEnd, Lease: 99})
			overtake(s, 3000, acquire)
		}},
		"overtaken long after that": {broken: true, then: func(s *story) {
			s.hint(150, 11)
			s.add(3500, history.Event{Kind: history.LeaseEnd, Lease: 99})
			overtake(s, 3000, acquire)
		}},
		"passed on a free name": {broken: true, then: func(s *story) { s.serve(3000, 5900, second, acquire); s.serve(200, 6010, third, acquire) }},
		"passed on a free name, with a silent watch": {then: func(s *story) {
			s.serve(3000, 5900, second, acquire)
			s.serve(200, 6010, third, acquire)
			s.add(7000, history.Event{Kind: history.Fault, Start: ms(100), Detail: "silence-watches  to [0]"}) // Its worker has no name.
		}},
		"passed on a free name, with a watch that is held back until a compaction": {then: func(s *story) {
			s.serve(3000, 5900, second, acquire)
			s.serve(200, 6010, third, acquire)
			s.add(7000, history.Event{Kind: history.Fault, Start: ms(100), Detail: "compact-watches "})
		}},
		"passed on a free name, while another worker's watch is silent": {broken: true, then: func(s *story) {
			s.serve(3000, 5900, second, acquire)
			s.serve(200, 6010, third, acquire)
			s.add(7000, history.Event{Kind: history.Fault, Start: ms(100), Detail: "compact-watches w9"})
		}},
		"refused for a hint alone": {broken: true, then: func(s *story) {
			s.callWith(5100, 5200, acquire, history.Event{Outcome: history.Held})
		}},
		"delayed by a second": {then: func(s *story) { s.hint(150, 11); s.serve(200, 6200, second, acquire) }},
		"delayed for longer":  {broken: true, then: func(s *story) { s.hint(150, 11); s.serve(200, 6600, second, acquire) }},
		"delayed twice by one hint": {broken: true, then: func(s *story) {
			s.hint(150, 11)
			s.serve(200, 6000, second, acquire)
			s.serve(6050, 7100, third, acquire)
		}},
		"delayed by two hints": {then: func(s *story) {
			s.hint(150, 11)
			s.serve(200, 6000, second, acquire)
			s.hint(6020, 21)
			s.serve(6050, 7100, third, acquire)
		}},
	} {
		var s story
		s.grant(100, first)
		s.release(5000, first)
		tt.then(&s)
		r := s.check(Config{TTL: 10 * time.Second, Exact: true})
		if slices.ContainsFunc(r.Failures, func(f Failure) bool { return f.Rule == Turn }) != tt.broken {
			t.Errorf("%s: got %v", name, r.Failures)
		}
	}
}
