package check

import (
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

// A call is a Call event with its Return. That of a killed worker ends with the worker's history, as Unknown.
type call struct {
	history.Event
	ret history.Event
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

	grant *call   // nil for a stray: a record that was returned to nobody
	calls []*call // the others that were given its Grant
}

// facts is a history, indexed.
type facts struct {
	byKind   map[history.Kind][]history.Event
	byLease  map[int64][]history.Event
	calls    []*call
	records  []*record // by revision
	byGrant  map[history.Grant]*record
	renewals []history.Event // the beliefs that show a deadline to have moved
}

func gather(events []history.Event) *facts {
	f := &facts{
		byKind:  map[history.Kind][]history.Event{},
		byLease: map[int64][]history.Event{},
		byGrant: map[history.Grant]*record{},
	}
	for _, e := range events {
		f.byKind[e.Kind] = append(f.byKind[e.Kind], e)
		if e.Lease != 0 {
			f.byLease[e.Lease] = append(f.byLease[e.Lease], e)
		}
	}
	f.gatherRecords(events)
	f.gatherCalls(events)
	f.gatherRenewals()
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
			f.records = append(f.records, rec)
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
	returns, lastSign := map[string]history.Event{}, map[string]history.Time{}
	for _, e := range events {
		lastSign[e.Process] = e.At
		if e.Kind == history.Return {
			returns[e.ID] = e
		}
	}
	for _, e := range f.byKind[history.Call] {
		ret, ok := returns[e.ID]
		if !ok {
			ret = history.Event{At: lastSign[e.Process], Outcome: history.Unknown}
		}
		c := &call{e, ret}
		f.calls = append(f.calls, c)
		if rec := f.byGrant[c.Grant]; rec != nil {
			rec.calls = append(rec.calls, c)
		}
		if rec := f.byGrant[ret.Grant]; rec != nil && c.granted() {
			rec.grant = c
		}
	}
}

func (f *facts) gatherRenewals() {
	until := map[history.Grant]history.Event{}
	for _, e := range f.byKind[history.Belief] {
		last, ok := until[e.Grant]
		if ok && last.Process == e.Process && e.Until.Sub(last.Until) > sameDeadline && e.Op != history.OpDetach {
			f.renewals = append(f.renewals, e)
		}
		until[e.Grant] = e
	}
}

// onLease reports whether an event of that kind about the lease was written by then.
func (f *facts) onLease(lease int64, kind history.Kind, by history.Time) bool {
	return slices.ContainsFunc(f.byLease[lease], func(e history.Event) bool { return e.Kind == kind && e.At <= by })
}
