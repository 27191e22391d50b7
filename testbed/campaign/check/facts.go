package check

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

const (
	never = history.Time(math.MaxInt64)
	// sameDeadline is above the error of history.TimeOf.
	sameDeadline = 2 * time.Millisecond
)

// A call is a Call event with its Return. That of a killed worker ends with the worker's history, as Unknown. A call
// about several names is split into one for each, with the same ID.
type call struct {
	history.Event
	ret      history.Event
	returned bool
}

// granted reports whether the call returned a lock.
func (c *call) granted() bool { return c.Op.Acquires() && c.ret.Outcome == history.OK }

// A window holds the moment at which etcd committed a revision.
type window struct{ from, to history.Time }

// A record is one key's life, from etcd's own events.
type record struct {
	history.Grant
	lease   int64
	put     window
	endRev  int64  // 0 if it was never removed
	end     window // never, if so
	removal cause

	grant    *call        // nil for a stray: a record that was returned to nobody
	detach   *call        // the Detach that returned it
	calls    []*call      // the others that were given its Grant
	believed history.Time // when a holder last counted on it

	movedFrom, movedTo *record // Detach, or a release within WithMinHold, puts a new record in place of the old
}

// given reports whether the record was returned to a caller.
func (rec *record) given() bool { return rec.grant != nil || rec.detach != nil }

// storedAt reports whether etcd had the record at a revision.
func (rec *record) storedAt(revision int64) bool {
	return int64(rec.Token) <= revision && (rec.endRev == 0 || revision < rec.endRev)
}

// A request is what the copies of one grant have in common.
type request struct {
	lease        int64
	name, holder string
}

func (rec *record) request() request { return request{rec.lease, rec.Name, rec.Holder} }

// facts is a history, indexed.
type facts struct {
	cfg      Config
	byKind   map[history.Kind][]history.Event
	byLease  map[int64][]history.Event
	calls    []*call
	records  []*record // by revision
	byGrant  map[history.Grant]*record
	byName   map[string][]*record
	troubles map[string][]window // by worker, in order of their start
	// renewalTroubles adds the keepalives that got no prompt answer that counts.
	renewalTroubles map[string][]window
	stops           map[string][]window     // those in which it did not run; they may overlap
	killed          map[string]history.Time // the last sign of each worker that died in a call
	signs           map[string]window       // from the first event of each process to its last
	renewals        []history.Event         // the beliefs that show a deadline to have moved
}

func gather(events []history.Event, cfg Config) *facts {
	f := &facts{
		cfg:      cfg,
		byKind:   map[history.Kind][]history.Event{},
		byLease:  map[int64][]history.Event{},
		byGrant:  map[history.Grant]*record{},
		byName:   map[string][]*record{},
		troubles: map[string][]window{},
		killed:   map[string]history.Time{},
		stops:    map[string][]window{},
		signs:    map[string]window{},
	}
	for _, e := range events {
		f.byKind[e.Kind] = append(f.byKind[e.Kind], e)
		if e.Lease != 0 {
			f.byLease[e.Lease] = append(f.byLease[e.Lease], e)
		}
	}
	f.gatherRecords(events)
	f.gatherCalls(events)
	f.gatherBeliefs()
	f.gatherTroubles()
	for _, rec := range f.records {
		rec.removal = f.causeOfRemoval(rec)
	}
	return f
}

func (f *facts) gatherRecords(events []history.Event) {
	current := map[string]*record{}
	for _, e := range events {
		switch e.Kind {
		case history.Put:
			rec := &record{Grant: e.Grant, lease: e.Lease, put: f.window(e), end: window{never, never}}
			if old := current[rec.Name]; old != nil && old.endRev == 0 {
				old.endRev, old.end, old.movedTo, rec.movedFrom = e.Revision, rec.put, rec, old
			}
			f.records, f.byName[rec.Name] = append(f.records, rec), append(f.byName[rec.Name], rec)
			f.byGrant[e.Grant], current[e.Grant.Name] = rec, rec
		case history.Delete:
			if rec := current[e.Grant.Name]; rec != nil {
				rec.endRev, rec.end = e.Revision, f.window(e)
			}
		}
	}
}

// window brackets a watch event: it came after every read that missed it was sent, and before it was seen.
func (f *facts) window(e history.Event) window {
	w := window{to: e.At}
	for _, probe := range slices.Backward(f.probesBefore(e.At)) {
		if probe.Revision < e.Revision {
			w.from = probe.Start
			break
		}
	}
	return w
}

func (f *facts) probesBefore(t history.Time) []history.Event {
	probes := f.byKind[history.Probe]
	n, _ := slices.BinarySearchFunc(probes, t, func(e history.Event, t history.Time) int { return int(e.At - t) })
	return probes[:n]
}

func (f *facts) gatherCalls(events []history.Event) {
	returns := map[string]history.Event{}
	for _, e := range events {
		f.signs[e.Process] = window{cmp.Or(f.signs[e.Process].from, e.At), e.At}
		if e.Kind == history.Return {
			returns[e.ID] = e
		}
	}
	for _, e := range f.byKind[history.Call] {
		ret, ok := returns[e.ID]
		if !ok {
			ret = history.Event{At: f.signs[e.Process].to, Outcome: history.Unknown}
			f.killed[e.Process] = ret.At
		}
		for _, c := range (call{e, ret, ok}).split() {
			f.calls = append(f.calls, c)
			if rec := f.byGrant[c.Grant]; rec != nil {
				rec.calls = append(rec.calls, c)
			}
			if rec := f.byGrant[c.ret.Grant]; rec != nil && c.granted() {
				rec.grant = c
			} else if rec != nil && c.Op == history.OpDetach {
				rec.detach = c
			}
		}
	}
}

func (c call) split() []*call {
	if len(c.Names) == 0 {
		return []*call{&c}
	}
	var calls []*call
	for _, name := range slices.Compact(slices.Sorted(slices.Values(c.Names))) {
		one := c
		one.Grant.Name = name
		switch {
		case c.Op == history.OpDoAll && c.granted():
			one.ret.Grant.Name = name
		case c.Op.Acquires() && c.ret.Grant.Name != name && slices.Contains(c.Names, c.ret.Grant.Name):
			one.ret.Outcome, one.ret.Grant = history.Unknown, history.Grant{} // it tells of another name
		}
		calls = append(calls, &one)
	}
	return calls
}

// askers returns the calls that may have put a record.
func (f *facts) askers(rec *record) []*call {
	if rec.grant != nil {
		return []*call{rec.grant}
	}
	owner := f.made(rec.lease).Process
	var calls []*call
	for _, c := range f.calls {
		if c.Op.Acquires() && c.Grant.Name == rec.Name && c.Grant.Holder == rec.Holder && c.At <= rec.put.to &&
			(owner == "" || c.Process == owner) {
			calls = append(calls, c)
		}
	}
	return calls
}

func (f *facts) gatherBeliefs() {
	until := map[history.Grant]history.Event{}
	for _, e := range f.byKind[history.Belief] {
		if rec := f.byGrant[e.Grant]; rec != nil {
			rec.believed = max(rec.believed, e.Start)
		}
		last, ok := until[e.Grant]
		if ok && last.Process == e.Process && e.Until.Sub(last.Until) > sameDeadline && e.Op != history.OpDetach {
			f.renewals = append(f.renewals, e)
		}
		until[e.Grant] = e
	}
}

// made returns the first promise of a lease, which tells who made it, when, and with what TTL. It is zero if there is none.
func (f *facts) made(lease int64) history.Event {
	for _, e := range f.byLease[lease] {
		if e.Kind == history.Promise {
			return e
		}
	}
	return history.Event{}
}

// periods returns a lease's TTL, and the time between its renewals.
func (f *facts) periods(lease int64) (ttl, renewEvery time.Duration) {
	ttl = cmp.Or(f.made(lease).TTL, f.cfg.TTL)
	return ttl, min(cmp.Or(f.cfg.RenewEvery, f.cfg.TTL/10*3), ttl/10*3)
}

// onLease reports whether an event of that kind about the lease was written by then.
func (f *facts) onLease(lease int64, kind history.Kind, by history.Time) bool {
	return slices.ContainsFunc(f.byLease[lease], func(e history.Event) bool { return e.Kind == kind && e.At <= by })
}

// during reports whether a request of the call's worker that was under way during the call left an event of that kind.
func (f *facts) during(c *call, kind history.Kind) bool {
	return slices.ContainsFunc(f.byKind[kind], func(e history.Event) bool {
		return e.Process == c.Process && e.Start <= c.ret.At && e.At >= c.At
	})
}
