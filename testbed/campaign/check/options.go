package check

import (
	"slices"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

func checkMaxWait(f *facts, r *Report) {
	for _, c := range f.calls {
		if c.MaxWait == nil || !c.returned {
			continue
		}
		due := c.At.Add(*c.MaxWait)
		if c.ret.Outcome == history.Held && !c.ret.Cancelled {
			if r.WaitsRunOut++; c.ret.At < due.Add(-sameDeadline) {
				r.Failf(MaxWait, "%s's %s of %s gave up at %v, before %v", c.Process, c.Op, c.Grant.Name, c.ret.At, due)
			}
		}
		if f.longestCalm(c.Process, due, c.ret.At) > prompt {
			r.Failf(MaxWait, "%s's %s of %s went on until %v, after %v", c.Process, c.Op, c.Grant.Name, c.ret.At, due)
		}
	}
}

func checkMinHold(f *facts, r *Report) {
	for _, rec := range f.records {
		if rec.grant == nil || rec.grant.MinHold == 0 {
			continue
		}
		due, last := max(rec.grant.At, rec.put.from).Add(rec.grant.MinHold), rec
		for last.movedTo != nil {
			last = last.movedTo
		}
		if last != rec {
			r.MinHolds++
		}
		switch {
		case last.end.to >= due, last.removal == byCampaign:
		case last.removal == byEtcd && (last == rec || last.end.to < f.promised(last.lease, never)): // lost, or ended early
		case slices.ContainsFunc(last.calls, func(c *call) bool { return c.Op == history.OpReleaseGrant }):
		default:
			r.Failf(MinHold, "%v was to stay until %v, and was removed by %s by %v", rec.Grant, due, last.removal, last.end.to)
		}
	}
}

// checkNotes holds what Inspect showed against the call that put the record.
func checkNotes(f *facts, r *Report) {
	const wallClock = time.Second // Since may be rounded, and is not monotonic
	for _, c := range f.calls {
		rec, note, since := f.byGrant[c.ret.Grant], c.ret.Note, c.ret.Start
		// A clean-up deletes each key by itself, so a record that nobody holds may outlast its note.
		if c.Op != history.OpInspect || rec == nil || note == "" && since == 0 && !rec.heldAt(c.ret.At) {
			continue
		}
		if note != "" {
			r.Notes++
		}
		for rec.movedFrom != nil {
			rec = rec.movedFrom
		}
		if !slices.ContainsFunc(f.askers(rec), func(asker *call) bool {
			timely := since >= asker.At.Add(-wallClock) && since <= rec.put.to.Add(wallClock)
			return asker.Note == note && (note == "" && since == 0 || note != "" && timely)
		}) {
			r.Failf(Notes, "%v was shown at %v with the note %q since %v, which is not its own", rec.Grant, c.ret.At, note, since)
		}
	}
}

// heldAt reports whether the record was returned to a caller, who had not begun to release or detach it by then.
func (rec *record) heldAt(t history.Time) bool {
	return rec.given() && !slices.ContainsFunc(rec.calls, func(c *call) bool {
		return (c.Op.Releases() || c.Op == history.OpDetach) && c.At <= t
	})
}
