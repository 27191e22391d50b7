package check

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

const ttl = 2 * time.Second

var (
	first  = history.Grant{Name: "x", Holder: "a", Token: 10}
	second = history.Grant{Name: "x", Holder: "b", Token: 20}
	other  = history.Grant{Name: "y", Holder: "b", Token: 20}
)

// A story is a history in the making, with times in milliseconds. Each grant is on the lease that its token numbers.
type story struct{ events []history.Event }

func ms(n int) history.Time { return history.Time(time.Duration(n) * time.Millisecond) }

func (s *story) add(at int, e history.Event) {
	e.At = ms(at)
	s.events = append(s.events, e)
}

func (s *story) call(from, to int, op history.Op, g history.Grant, outcome history.Outcome, result history.Grant) {
	s.callWith(from, to, history.Event{Op: op, Grant: g}, history.Event{Outcome: outcome, Grant: result})
}

func (s *story) callWith(from, to int, call, ret history.Event) {
	call.Kind, call.ID = history.Call, fmt.Sprint(len(s.events))
	ret.Kind, ret.ID = history.Return, call.ID
	if call.Op.Acquires() {
		call.Grant.Token = 0
	}
	s.add(from, call)
	s.add(to, ret)
}

func (s *story) keepAlive(at int, lease etcdlock.Token) {
	s.add(at, history.Event{Kind: history.KeepAlive, Lease: int64(lease)})
}

func (s *story) trouble(from, to int) {
	s.add(to, history.Event{Kind: history.Trouble, Start: ms(from)})
}

// hang has an acquire ask for g on a lease, and never return.
func (s *story) hang(at int, g history.Grant, lease etcdlock.Token) {
	g.Token = 0
	s.add(at, history.Event{Kind: history.Call, ID: fmt.Sprint(len(s.events)), Op: history.OpAcquire, Grant: g})
	s.add(at+250, history.Event{Kind: history.Waiting, Start: ms(at), Grant: g, Lease: int64(lease)})
}

// observe has an Observe of x yield the grants, one every 10 ms from 1000 on.
func (s *story) observe(from, to int, grants ...history.Grant) {
	id := fmt.Sprint(len(s.events))
	s.call(from, to, history.OpObserve, history.Grant{Name: "x"}, history.OK, history.Grant{})
	for i, g := range grants {
		s.add(1000+10*i, history.Event{Kind: history.Observed, ID: id, Grant: g})
	}
}

// grantWith grants g on a lease, to a call with options.
func (s *story) grantWith(at int, g history.Grant, lease etcdlock.Token, call history.Event) {
	call.Op, call.Grant = history.OpAcquire, g
	s.put(at+5, g, lease)
	s.callWith(at, at+10, call, history.Event{Outcome: history.OK, Grant: g})
}

// move has second granted at 300 with a minimum hold, and written again by its release.
func (s *story) move(minHold time.Duration) (moved history.Grant) {
	moved = history.Grant{Name: second.Name, Holder: second.Holder, Token: 30}
	s.release(200, first)
	s.grantWith(300, second, second.Token, history.Event{MinHold: minHold})
	s.call(400, 410, history.OpRelease, second, history.OK, history.Grant{})
	s.put(405, moved, moved.Token)
	return moved
}

// set has a call for y and z give up, and then leave a record of each name that is given a token.
func (s *story) set(op history.Op, y, z etcdlock.Token) {
	call := history.Event{Op: op, Names: []string{"y", "z"}, Grant: history.Grant{Holder: "c"}}
	s.callWith(200, 210, call, history.Event{Outcome: history.Unknown})
	for name, token := range map[string]etcdlock.Token{"y": y, "z": z} {
		if token != 0 {
			s.put(10*int(token)+100, history.Grant{Name: name, Holder: "c", Token: token}, 20)
		}
	}
}

func (s *story) wait(from, to int, maxWait time.Duration) {
	s.callWith(from, to, history.Event{Op: history.OpAcquire, Grant: second, MaxWait: &maxWait},
		history.Event{Outcome: history.Held, Grant: first})
}

// note has a record granted with one note, and inspected with another.
func (s *story) note(given, shown string) {
	s.grantWith(200, other, other.Token, history.Event{Note: given})
	ret := history.Event{Outcome: history.OK, Grant: other, Note: shown}
	if shown != "" {
		ret.Start = ms(200)
	}
	s.callWith(300, 310, history.Event{Op: history.OpInspect, Grant: history.Grant{Name: other.Name}}, ret)
}

// double has a request that was answered, and whose record was released, put a record again at 900.
func (s *story) double() {
	s.release(200, first)
	s.put(900, history.Grant{Name: first.Name, Holder: first.Holder, Token: 20}, first.Token)
}

func (s *story) put(at int, g history.Grant, lease etcdlock.Token) {
	s.add(at-1, history.Event{Kind: history.Probe, Start: ms(at - 2), Revision: int64(g.Token) - 1})
	s.add(at, history.Event{Kind: history.Put, Grant: g, Lease: int64(lease), Revision: int64(g.Token)})
	s.add(at, history.Event{Kind: history.Witnessed, Lease: int64(lease)})
}

func (s *story) promise(sent, answered int, g history.Grant, term uint64) {
	s.add(answered, history.Event{Kind: history.Promise, Start: ms(sent), Lease: int64(g.Token), TTL: ttl, Term: term})
}

func (s *story) renew(at int, g history.Grant) {
	s.keepAlive(at, g.Token)
	s.promise(at, at+10, g, 1)
}

// renewGrant has a Client.Renew send a keepalive.
func (s *story) renewGrant(at int, g history.Grant) {
	s.add(at+10, history.Event{Kind: history.KeepAlive, Lease: int64(g.Token), ID: fmt.Sprint(len(s.events) + 1)})
	s.call(at, at+20, history.OpRenew, g, history.Unknown, history.Grant{})
}

// detach has first detached at 200, with the token 12.
func (s *story) detach() (detached history.Grant) {
	detached = history.Grant{Name: first.Name, Holder: first.Holder, Token: 12}
	s.put(205, detached, detached.Token)
	s.call(200, 210, history.OpDetach, first, history.OK, detached)
	return detached
}

// renewAcrossAnElection has a deposed leader answer a keepalive. Its term was last seen by a read sent at 400.
func (s *story) renewAcrossAnElection() {
	s.add(410, history.Event{Kind: history.Probe, Start: ms(400), Revision: 10, Term: 1})
	s.add(600, history.Event{Kind: history.Probe, Start: ms(590), Revision: 10, Term: 2})
	s.promise(700, 710, first, 1)
}

func (s *story) grant(at int, g history.Grant) {
	s.promise(at, at+1, g, 0)
	s.put(at+5, g, g.Token)
	s.call(at, at+10, history.OpTryAcquire, g, history.OK, g)
}

func (s *story) delete(at int, g history.Grant) {
	s.add(at-1, history.Event{Kind: history.Probe, Start: ms(at - 2), Revision: int64(g.Token)})
	s.add(at, history.Event{Kind: history.Delete, Grant: history.Grant{Name: g.Name}, Revision: int64(g.Token) + 5})
}

func (s *story) endLease(at int, g history.Grant) {
	s.delete(at, g)
	s.add(at, history.Event{Kind: history.LeaseEnd, Lease: int64(g.Token), Revision: int64(g.Token) + 5})
}

func (s *story) release(at int, g history.Grant) {
	s.delete(at+5, g)
	s.call(at, at+10, history.OpRelease, g, history.OK, history.Grant{})
}

func (s *story) believe(at, until int, g history.Grant) {
	s.add(at, history.Event{Kind: history.Belief, Grant: g, Start: ms(at), Until: ms(until)})
}

func (s *story) update(at int, id, parent string) {
	s.add(at, history.Event{Kind: history.Write, ID: id, Parent: parent, Grant: first})
	s.add(at+1, history.Event{Kind: history.Acked, ID: id, Grant: first})
}

// stray is an acquire of second that timed out at 310, and was applied at 800.
func (s *story) stray() {
	s.call(300, 310, history.OpTryAcquire, second, history.Unknown, history.Grant{})
	s.put(800, second, second.Token)
}

// strand leaves a stray on first's lease, which is renewed at 3900 in trouble.
func (s *story) strand() {
	stray := history.Grant{Name: "y", Holder: "c", Token: 11}
	s.call(120, 130, history.OpTryAcquire, stray, history.Unknown, history.Grant{})
	s.put(150, stray, first.Token)
	s.trouble(150, 4000)
	s.renew(3200, first)
	s.keepAlive(3900, first.Token)
}

// resurrect has a second copy of first's request land after the campaign's delete.
func (s *story) resurrect() {
	s.add(190, history.Event{Kind: history.Remove, Grant: first})
	s.delete(200, first)
	s.put(300, history.Grant{Name: first.Name, Holder: first.Holder, Token: 20}, first.Token)
}

func (s *story) check(cfg Config) Report {
	slices.SortStableFunc(s.events, func(a, b history.Event) int { return cmp.Compare(a.At, b.At) })
	return Run(s.events, cfg)
}

func TestEachRuleFailsOnItsBreachAlone(t *testing.T) {
	var none history.Grant
	tests := map[string]struct {
		then     func(*story) // after first was granted at 100
		broken   []Rule
		overlaps [3]int // removed, early end, unexplained
	}{
		"a handover passes": {then: func(s *story) {
			s.believe(200, 1900, first)
			s.call(200, 210, history.OpTryAcquire, second, history.Held, first)
			s.update(250, "1", "")
			s.release(300, first)
			s.call(320, 330, history.OpInspect, history.Grant{Name: "x"}, history.Free, none)
			s.grant(400, second)
			s.update(450, "2", "1")
			s.call(500, 510, history.OpReleaseGrant, first, history.Lost, none)
		}},
		"an expiry passes": {then: func(s *story) {
			s.believe(1800, 1900, first)
			s.endLease(2200, first)
			s.grant(2300, second)
		}},
		"a release that lands late passes": {then: func(s *story) {
			s.call(200, 210, history.OpRelease, first, history.Unknown, none)
			s.call(300, 310, history.OpTryAcquire, second, history.Held, first)
			s.delete(900, first)
		}},
		"a stray that refuses others passes": {then: func(s *story) {
			s.release(200, first)
			s.stray()
			s.call(900, 910, history.OpTryAcquire, first, history.Held, second)
			s.endLease(2500, second)
		}},
		"two holders": {broken: []Rule{Removals, Linearizable}, then: func(s *story) { s.grant(200, second) }},
		"a grant that etcd never stored": {broken: []Rule{Linearizable}, then: func(s *story) {
			s.release(200, first)
			s.call(300, 310, history.OpAcquire, second, history.OK, second)
		}},
		"a refusal after the expiry": {broken: []Rule{Linearizable}, then: func(s *story) {
			s.endLease(2200, first)
			s.call(2300, 2310, history.OpTryAcquire, second, history.Held, first)
		}},
		"a loss before the expiry": {broken: []Rule{Linearizable}, then: func(s *story) {
			s.call(300, 310, history.OpRenew, first, history.Lost, none)
			s.endLease(2200, first)
		}},
		"a list without the record": {broken: []Rule{Linearizable}, then: func(s *story) {
			s.call(200, 210, history.OpList, none, history.OK, none)
		}},
		"a release that deletes nothing": {broken: []Rule{Linearizable}, then: func(s *story) {
			s.call(200, 210, history.OpRelease, first, history.OK, none)
			s.endLease(2200, first)
		}},
		"a renewal of a deleted record": {broken: []Rule{Linearizable}, then: func(s *story) {
			s.believe(150, 1900, first)
			s.add(190, history.Event{Kind: history.Remove, Grant: first})
			s.delete(200, first)
			s.promise(700, 710, first, 1)
			s.believe(800, 2500, first)
		}},
		"a token given twice": {broken: []Rule{Linearizable, Tokens}, then: func(s *story) {
			s.release(200, first)
			s.call(300, 310, history.OpAcquire, first, history.OK, first)
		}},
		"a delete by a stranger": {broken: []Rule{Removals}, then: func(s *story) { s.delete(200, first) }},
		"a revoke under the holder": {broken: []Rule{Removals}, then: func(s *story) {
			s.add(190, history.Event{Kind: history.Revoke, Lease: int64(first.Token)})
			s.endLease(200, first)
		}},
		"a release that takes its delete for a loss": {broken: []Rule{Removals}, then: func(s *story) {
			s.call(200, 900, history.OpReleaseGrant, first, history.Lost, none)
			s.delete(210, first)
		}},
		"a release whose first answer was hidden passes": {then: func(s *story) {
			s.call(200, 900, history.OpReleaseGrant, first, history.Lost, none)
			s.delete(210, first)
			s.add(220, history.Event{Kind: history.Resent, Start: ms(200)})
		}},
		"a lost update": {broken: []Rule{Updates}, then: func(s *story) {
			s.update(200, "1", "")
			s.update(300, "2", "")
		}},
		"an overlap after the campaign's delete passes": {overlaps: [3]int{1, 0, 0}, then: func(s *story) {
			s.add(190, history.Event{Kind: history.Remove, Grant: first})
			s.delete(200, first)
			s.grant(210, second)
			s.believe(300, 1900, first)
		}},
		"an overlap after an early end passes": {overlaps: [3]int{0, 1, 0}, then: func(s *story) {
			s.endLease(200, first)
			s.grant(210, second)
			s.believe(300, 1900, first)
		}},
		"an overlap from a late deadline": {broken: []Rule{Beliefs}, overlaps: [3]int{0, 0, 1}, then: func(s *story) {
			s.promise(700, 1700, first, 1)
			s.endLease(2800, first)
			s.grant(2900, second)
			s.believe(3400, 3500, first)
		}},
		"a deadline beyond the promise": {broken: []Rule{Beliefs}, then: func(s *story) { s.believe(200, 2200, first) }},
		"a deadline from a deposed leader": {broken: []Rule{Beliefs}, then: func(s *story) {
			s.add(600, history.Event{Kind: history.Probe, Start: ms(590), Revision: 10, Term: 2})
			s.promise(700, 710, first, 1)
			s.believe(800, 2500, first)
		}},
		"a deadline from a read before the election passes": {then: func(s *story) {
			s.renewAcrossAnElection()
			s.believe(800, 2400, first)
		}},
		"a deadline from after the term was last seen": {broken: []Rule{Beliefs}, then: func(s *story) {
			s.renewAcrossAnElection()
			s.believe(800, 2401, first)
		}},
		"a stray that goes soon from a lease in use passes": {then: func(s *story) {
			s.call(50, 60, history.OpTryAcquire, other, history.Unknown, none)
			s.put(500, other, first.Token)
			s.keepAlive(600, first.Token)
			s.delete(700, other)
			s.release(800, first)
			s.keepAlive(5000, first.Token)
		}},
		"a late grant that stands for a renewal period passes": {then: func(s *story) {
			s.release(200, first)
			s.stray()
			s.keepAlive(3300, second.Token)
		}},
		"a late grant that is renewed in a calm": {broken: []Rule{Orphans}, then: func(s *story) {
			s.release(200, first)
			s.stray()
			s.keepAlive(3500, second.Token)
		}},
		"a stray that is renewed in trouble passes": {then: func(s *story) {
			s.release(200, first)
			s.stray()
			s.trouble(900, 2000)
			s.keepAlive(3500, second.Token)
		}},
		"a stray whose worker died waiting for its delete passes": {then: func(s *story) {
			s.release(200, first)
			s.stray()
			s.add(1150, history.Event{Kind: history.Waiting, Start: ms(900)})
			s.keepAlive(3500, second.Token)
		}},
		"a stray that is renewed in a calm after a slow request": {broken: []Rule{Orphans}, then: func(s *story) {
			s.release(200, first)
			s.stray()
			s.add(1150, history.Event{Kind: history.Waiting, Start: ms(900)})
			s.trouble(900, 1200)
			s.keepAlive(3900, second.Token)
		}},
		"a stray that is renewed in trouble for over a TTL": {broken: []Rule{Orphans}, then: func(s *story) {
			s.release(200, first)
			s.stray()
			s.trouble(900, 9600)
			s.keepAlive(9500, second.Token)
		}},
		"a stray that cannot be deleted from under a lock passes": {then: func(s *story) {
			s.strand()
			s.release(4000, first)
		}},
		"a stray that is renewed for a request that is in flight at a kill passes": {then: func(s *story) {
			s.strand()
			s.release(200, first)
			s.hang(2000, other, first.Token)
		}},
		"a stray that is renewed while a request on another lease is in flight": {broken: []Rule{Orphans}, then: func(s *story) {
			s.strand()
			s.release(200, first)
			s.hang(2000, other, other.Token)
		}},
		"a stray that is renewed for a lock that came after its time": {broken: []Rule{Orphans}, then: func(s *story) {
			s.strand()
			s.release(200, first)
			s.grantWith(3850, second, first.Token, history.Event{})
			s.release(4000, second)
		}},
		"a record that is renewed after its release failed": {broken: []Rule{Orphans}, then: func(s *story) {
			s.call(200, 210, history.OpRelease, first, history.Unknown, none)
			s.call(2000, 2010, history.OpRenew, first, history.Unknown, none)
			s.keepAlive(2300, first.Token)
		}},
		"a lock whose holder was killed at its work passes": {then: func(s *story) {
			s.add(200, history.Event{Kind: history.Call, ID: "last", Op: history.OpCmp, Grant: first})
			s.keepAlive(5000, first.Token)
		}},
		"a Renew after a release failed passes": {then: func(s *story) {
			s.call(200, 210, history.OpRelease, first, history.Unknown, none)
			s.renewGrant(2290, first)
		}},
		"a record that nobody asked for": {broken: []Rule{Orphans}, then: func(s *story) { s.put(500, other, 20) }},
		"a double that waits for the sweep passes": {then: func(s *story) {
			s.double()
			s.keepAlive(3400, first.Token)
		}},
		"a double that outlasts the sweep": {broken: []Rule{Orphans}, then: func(s *story) {
			s.double()
			s.keepAlive(3600, first.Token)
		}},
		"an unknown outcome that waits for the sweep": {broken: []Rule{Orphans}, then: func(s *story) {
			s.call(300, 900, history.OpTryAcquire, other, history.Unknown, none)
			s.put(400, other, other.Token)
			s.add(790, history.Event{Kind: history.Attempt, Start: ms(300), Lease: 20, Grant: other, Outcome: history.Unknown})
			s.keepAlive(3000, other.Token)
		}},
		"a late copy of a grant that is renewed for its holder passes": {then: func(s *story) {
			s.resurrect()
			s.believe(1450, 1900, first)
			s.keepAlive(2500, first.Token)
		}},
		"a late copy of a grant that its holder takes for its own": {broken: []Rule{Orphans}, then: func(s *story) {
			s.resurrect()
			s.promise(3500, 3510, first, 0)
			s.believe(4250, 4300, first)
			s.keepAlive(4900, first.Token)
		}},
		"a late copy of a grant that is renewed for nobody": {broken: []Rule{Orphans}, then: func(s *story) {
			s.resurrect()
			s.keepAlive(3000, first.Token)
		}},
		"a keepalive held up by a freeze passes": {then: func(s *story) {
			s.add(4490, history.Event{Kind: history.Frozen, Start: ms(120), Detail: "w"})
			s.add(4500, history.Event{Kind: history.KeepAlive, Process: "w", Lease: int64(first.Token)})
		}},
		"a freeze that is reported twice counts once": {broken: []Rule{Orphans}, then: func(s *story) {
			s.add(2120, history.Event{Kind: history.Frozen, Start: ms(120), Detail: "w"})
			s.add(2130, history.Event{Kind: history.Frozen, Start: ms(115), Detail: "w"})
			s.add(5400, history.Event{Kind: history.Trouble, Process: "w", Start: ms(2130)})
			s.promise(4900, 4910, first, 1)
			s.add(5500, history.Event{Kind: history.KeepAlive, Process: "w", Lease: int64(first.Token)})
		}},
		"a stray that has outlasted its note passes": {then: func(s *story) {
			s.callWith(200, 210, history.Event{Op: history.OpAcquire, Grant: other, Note: "why"}, history.Event{Outcome: history.Unknown})
			s.put(220, other, other.Token)
			s.call(300, 310, history.OpInspect, history.Grant{Name: other.Name}, history.OK, other)
		}},
		"a lease that is used again passes": {then: func(s *story) {
			s.release(200, first)
			s.grantWith(300, other, first.Token, history.Event{})
		}},
		"a Detach passes": {then: func(s *story) {
			detached := s.detach()
			s.call(300, 310, history.OpRenew, first, history.Lost, none)
			s.renewGrant(4000, detached)
			s.release(4100, detached)
			s.put(4200, other, 12)
			s.call(4190, 4210, history.OpAcquire, other, history.OK, other)
		}},
		"a Detach that keeps its token": {broken: []Rule{Linearizable, Tokens}, then: func(s *story) {
			s.call(200, 210, history.OpDetach, first, history.OK, history.Grant{Name: "x", Holder: "a", Token: 9})
		}},
		"a detached grant that shares its lease": {broken: []Rule{Exclusive}, then: func(s *story) {
			s.detach()
			s.grantWith(300, other, 12, history.Event{})
		}},
		"a detached grant that is renewed unasked": {broken: []Rule{Orphans}, then: func(s *story) {
			s.detach()
			s.keepAlive(2300, 12)
		}},
		"a detached grant that a sweep deletes": {broken: []Rule{Removals}, then: func(s *story) { s.delete(300, s.detach()) }},
		"a Renew that extends another lock": {broken: []Rule{Exclusive}, then: func(s *story) {
			s.grantWith(300, other, first.Token, history.Event{})
			s.renewGrant(400, first)
		}},
		"a Renew that tells the time left passes": {then: func(s *story) {
			s.add(1110, history.Event{Kind: history.Left, Start: ms(1100), Lease: 10, TTL: ttl})
			s.add(1120, history.Event{Kind: history.Extended, Grant: first, Until: ms(3100)})
		}},
		"a Renew that tells more than is left": {broken: []Rule{Beliefs}, then: func(s *story) {
			s.add(1110, history.Event{Kind: history.Left, Start: ms(1100), Lease: 10, TTL: time.Second})
			s.add(1120, history.Event{Kind: history.Extended, Grant: first, Until: ms(2900)})
		}},
		"a total that changes": {broken: []Rule{Bank}, then: func(s *story) {
			s.add(200, history.Event{Kind: history.Transfer, Total: 5})
		}},
		"a whole DoAll passes":         {then: func(s *story) { s.set(history.OpDoAll, 20, 20) }},
		"half a DoAll":                 {broken: []Rule{Sets}, then: func(s *story) { s.set(history.OpDoAll, 20, 0) }},
		"a DoAny with one name passes": {then: func(s *story) { s.set(history.OpDoAny, 0, 20) }},
		"a DoAny with two names":       {broken: []Rule{Sets}, then: func(s *story) { s.set(history.OpDoAny, 20, 30) }},
		"a DoAny whose requests land late passes": {then: func(s *story) {
			s.trouble(200, 210)
			s.set(history.OpDoAny, 20, 30)
		}},
		"a Cmp that is true after the release": {broken: []Rule{Linearizable}, then: func(s *story) {
			s.release(200, first)
			s.call(300, 310, history.OpCmp, first, history.OK, none)
		}},
		"a prefix without its record": {broken: []Rule{Linearizable}, then: func(s *story) {
			s.callWith(200, 210, history.Event{Op: history.OpListPrefix, Prefix: "x"}, history.Event{Outcome: history.OK})
		}},
		"another prefix passes": {then: func(s *story) {
			s.callWith(200, 210, history.Event{Op: history.OpListPrefix, Prefix: "y"}, history.Event{Outcome: history.OK})
		}},
		"an Observe that skips passes": {then: func(s *story) {
			s.release(200, first)
			s.grant(300, second)
			s.observe(150, 9000, first, second)
		}},
		"an Observe that goes back": {broken: []Rule{Observe}, then: func(s *story) {
			s.release(200, first)
			s.observe(150, 1100, first, none, first)
		}},
		"an Observe that starts in the past": {broken: []Rule{Observe}, then: func(s *story) {
			s.release(200, first)
			s.grant(300, second)
			s.observe(400, 1100, first)
		}},
		"an Observe of a grant that never was":   {broken: []Rule{Observe}, then: func(s *story) { s.observe(150, 1100, second) }},
		"an Observe that shows a held lock free": {broken: []Rule{Observe}, then: func(s *story) { s.observe(150, 1100, first, none) }},
		"an Observe that misses a release": {broken: []Rule{Observe}, then: func(s *story) {
			s.release(1200, first)
			s.observe(150, 3300, first)
		}},
		"an Observe that waits for a slow reader passes": {then: func(s *story) {
			s.release(1200, first)
			s.observe(150, 3300, first)
			s.events[len(s.events)-1].Until = ms(1900)
		}},
		"an Observe that shows nothing":          {broken: []Rule{Observe}, then: func(s *story) { s.observe(150, 3300) }},
		"a wait that ends on time passes":        {then: func(s *story) { s.wait(200, 1250, time.Second) }},
		"a wait that ends early":                 {broken: []Rule{MaxWait}, then: func(s *story) { s.wait(200, 1100, time.Second) }},
		"a wait that ends late":                  {broken: []Rule{MaxWait}, then: func(s *story) { s.wait(200, 3300, time.Second) }},
		"a minimum hold passes":                  {then: func(s *story) { s.delete(1400, s.move(time.Second)) }},
		"a minimum hold that is cut short":       {broken: []Rule{MinHold}, then: func(s *story) { s.delete(1200, s.move(time.Second)) }},
		"a record that is written again unasked": {broken: []Rule{Removals}, then: func(s *story) { s.move(0) }},
		"a note passes":                          {then: func(s *story) { s.note("why", "why") }},
		"a note that is missing":                 {broken: []Rule{Notes}, then: func(s *story) { s.note("why", "") }},
		"another grant's note":                   {broken: []Rule{Notes}, then: func(s *story) { s.note("", "why") }},
		"a worker's own finding":                 {broken: []Rule{API}, then: func(s *story) { s.add(200, history.Event{Kind: history.Bug}) }},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			var s story
			s.grant(100, first)
			tt.then(&s)
			dir := t.TempDir()
			r := s.check(Config{TTL: ttl, Timeout: time.Minute, PictureDir: dir})

			var broken []Rule
			for _, f := range r.Failures {
				if f.Rule != Progress && !slices.Contains(broken, f.Rule) {
					broken = append(broken, f.Rule)
				}
				if strings.HasPrefix(f.Detail, "no order fits") {
					if _, err := os.Stat(filepath.Join(dir, "x.html")); err != nil {
						t.Errorf("no picture: %v", err)
					}
				}
			}
			if !slices.Equal(broken, tt.broken) {
				t.Errorf("broke %v; want %v\n%v", broken, tt.broken, r.Failures)
			}
			if got := [3]int{r.OverlapsRemoved, r.OverlapsEarlyEnd, r.OverlapsUnexplained}; got != tt.overlaps {
				t.Errorf("overlaps are %v; want %v", got, tt.overlaps)
			}
		})
	}
}

func TestLittleWorkIsNoPass(t *testing.T) {
	var s story
	s.grant(100, first)
	s.update(200, "1", "")
	got := fmt.Sprint(s.check(Config{TTL: ttl, MinUpdates: 2, Exact: true, Timeout: time.Minute}).Failures)
	for _, want := range []string{
		"1 updates were acknowledged", "no call of Renew", "renew itself", "no transaction", "no fault",
		"was shared", "used again", "no transfer", "Observe showed", "no note", "no WithMaxWait", "no WithMinHold",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("%q is not among %s", want, got)
		}
	}
}

func TestCheckerTimeoutIsNoPass(t *testing.T) {
	var s story
	s.grant(100, first)
	for range 60 { // each subset of these is tried before the impossible call is given up on
		s.call(200, 400, history.OpRenew, first, history.OK, history.Grant{})
	}
	s.call(300, 310, history.OpRenew, first, history.Lost, history.Grant{})
	if got := fmt.Sprint(s.check(Config{TTL: ttl, Timeout: time.Millisecond}).Failures); !strings.Contains(got, "not checked") {
		t.Fatalf("no timeout among %s", got)
	}
}

func TestKeepAliveThatWasHeldUpCountsFromWhenItWasDue(t *testing.T) {
	for _, tt := range []struct {
		promised, renewed int
		broken            bool
	}{{3600, 5000, false}, {3900, 5000, true}, {3600, 9500, true}} {
		var s story
		s.stray()
		s.trouble(900, 9600)
		s.promise(tt.promised, tt.promised+10, second, 0)
		s.keepAlive(tt.renewed, second.Token)
		r := s.check(Config{TTL: ttl, RenewEvery: 600 * time.Millisecond})
		if slices.ContainsFunc(r.Failures, func(f Failure) bool { return f.Rule == Orphans }) != tt.broken {
			t.Errorf("%+v: got %v", tt, r.Failures)
		}
	}
}
