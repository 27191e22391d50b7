package check

import (
	"slices"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

func TestRulesOfExactTime(t *testing.T) {
	lose := func(s *story, at int) { s.add(at, history.Event{Kind: history.Loss, Grant: first}) }
	idle := func(s *story) { s.add(15_000, history.Event{Kind: history.Batch}) } // the worker lives on, and renews nothing
	hazard := func(s *story, worker string) {
		s.add(9000, history.Event{Kind: history.Hazard, Start: ms(8000), Until: ms(9000), Detail: worker})
	}
	for name, tt := range map[string]struct {
		then   func(*story) // after first was granted at 100
		broken []Rule
	}{
		"a removal that the next renewal finds": {then: func(s *story) { s.delete(200, first); s.believe(5100, 0, first) }},
		"a removal that goes unnoticed": {broken: []Rule{Notice}, then: func(s *story) {
			s.delete(200, first)
			s.believe(5300, 0, first)
		}},
		"a removal that trouble hides": {then: func(s *story) {
			s.delete(200, first)
			s.trouble(3000, 4000)
			s.believe(5300, 0, first)
		}},
		"a loss after a removal": {then: func(s *story) { s.delete(200, first); lose(s, 9100) }},
		"a loss in calm":         {broken: []Rule{Kept}, then: func(s *story) { hazard(s, "w"); lose(s, 9100) }},
		"a loss in trouble":      {then: func(s *story) { hazard(s, "w"); s.trouble(3100, 9000); lose(s, 9100) }},
		"a loss to silent connections": {broken: []Rule{Kept}, then: func(s *story) {
			hazard(s, "another")
			s.trouble(3100, 9000)
			lose(s, 9100)
		}},
		"a loss to its own Detach": {broken: []Rule{Kept}, then: func(s *story) { s.detach(); lose(s, 207) }},
		"endpoints refused in an outage": {then: func(s *story) {
			hazard(s, "")
			s.add(9100, history.Event{Kind: history.Distrust, Start: ms(9050)})
		}},
		"endpoints refused for one stray": {broken: []Rule{API}, then: func(s *story) {
			s.add(9100, history.Event{Kind: history.Distrust, Start: ms(9050)})
		}},
		"a loss before the deadline": {broken: []Rule{Kept}, then: func(s *story) {
			s.believe(200, 9100, first)
			s.trouble(1000, 8000)
			lose(s, 8000)
		}},
		"a loss while keepalives go unanswered": {then: func(s *story) {
			hazard(s, "")
			for at := 3100; at < 9100; at += 1000 {
				s.keepAlive(at, first.Token)
			}
			lose(s, 9100)
		}},
		"a loss though keepalives are answered": {broken: []Rule{Kept}, then: func(s *story) {
			hazard(s, "")
			for at := 3100; at < 9100; at += 1000 {
				s.keepAlive(at, first.Token)
				s.promise(at, at+10, first, 1)
			}
			lose(s, 9100)
		}},
		"a lease that etcd ends early": {then: func(s *story) { idle(s); s.endLease(200, first) }},
		"a lease that has long been idle": {then: func(s *story) {
			s.promise(600_000, 600_010, first, 1)
			s.add(700_000, history.Event{Kind: history.Batch})
		}},
		"leases that end for no reason":     {broken: []Rule{Guest}, then: idle},
		"leases that end with their worker": {then: func(*story) {}},
		"leases that end after trouble":     {then: func(s *story) { idle(s); s.trouble(200, 500) }},
		"leases that end with Close": {then: func(s *story) {
			idle(s)
			s.call(200, 210, history.OpClose, history.Grant{}, history.OK, history.Grant{})
		}},
		"a lease that ends after Detach": {then: func(s *story) {
			idle(s)
			s.call(90, 210, history.OpDetach, first, history.Unknown, history.Grant{})
		}},
		"a lease that ends after a minimum hold": {then: func(s *story) {
			idle(s)
			s.grantWith(300, other, other.Token, history.Event{MinHold: time.Second})
		}},
	} {
		var s story
		s.grant(100, first)
		tt.then(&s)
		for i := range s.events {
			if s.events[i].Process = "w"; s.events[i].Kind == history.Promise {
				s.events[i].TTL = 10 * time.Second
			}
		}
		for _, exact := range []bool{true, false} {
			var broken []Rule
			for _, f := range s.check(Config{TTL: 10 * time.Second, RenewEvery: 3 * time.Second, Exact: exact}).Failures {
				if slices.Contains([]Rule{Notice, Kept, Guest, API}, f.Rule) {
					broken = append(broken, f.Rule)
				}
			}
			if exact && !slices.Equal(broken, tt.broken) || !exact && broken != nil {
				t.Errorf("%s, with Exact %v: broke %v", name, exact, broken)
			}
		}
	}
}
