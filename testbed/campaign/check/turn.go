package check

import (
	"slices"
	"strings"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

const (
	// takesItsPlace is how long the longest waiter may take to become the runner-up.
	takesItsPlace = time.Second
	// sameTime is how far apart two waits may begin, and still be served in either order.
	sameTime = 1500 * time.Millisecond
	// lastCall is how long before its limit a call may stop giving way, over the slowest link that counts as calm.
	lastCall = 1100 * time.Millisecond
	// A runner-up that does not take a free name delays it by at least outwaited, and at most mostDelay.
	outwaited, mostDelay = 700 * time.Millisecond, 1500 * time.Millisecond
)

// waits reports whether the call waits for its lock.
func (c *call) waits() bool {
	return c.Op.Acquires() && c.Op != history.OpTryAcquire && (c.MaxWait == nil || *c.MaxWait > 0)
}

// gaveWay reports whether a wait ended while it was leaving a free name to a runner-up. Its refusal then names no record.
func (c *call) gaveWay() bool {
	return c.waits() && c.ret.Outcome == history.Held && c.ret.Grant.Token == 0
}

// patientUntil returns when the call ended, or came so near to its limit that it may ask as TryAcquire does.
func (c *call) patientUntil() history.Time {
	until := c.ret.At
	if c.Until != 0 {
		until = min(until, c.Until.Add(-lastCall))
	}
	if c.MaxWait != nil {
		until = min(until, c.At.Add(*c.MaxWait-lastCall))
	}
	return until
}

// checkTurns finds the waits that were overtaken. Once a call has been the longest waiter for a while, no call that began
// clearly later may be served before it, if both are calm. A DoAny has no place of its own, but gives way.
func checkTurns(f *facts, r *Report) {
	for _, c := range f.calls {
		if c.gaveWay() && !c.ret.Cancelled && !f.troubled(c.Process, c.At, c.ret.At) {
			r.Failf(Turn, "%s ran out of time for %s at %v because of a hint alone", c.ID, c.Grant.Name, c.ret.At)
		}
		if !c.waits() || c.Op == history.OpDoAny {
			continue
		}
		longest, until := c.At, c.patientUntil()
		for _, rival := range f.calls {
			if rival.waits() && rival.ID != c.ID && rival.At <= c.At.Add(sameTime) && slices.Contains(c.Names, rival.Grant.Name) {
				longest = max(longest, rival.ret.At)
			}
		}
		from := longest.Add(takesItsPlace)
		if from >= until {
			continue
		}
		if f.keptItsPlace(c, until) {
			r.Turns++
		}
		for _, rec := range f.byName[c.Grant.Name] {
			if later := rec.grant; later != nil && later.waits() && later.ID != c.ID && rec.put.from > from &&
				rec.put.to < until && rec.put.to <= later.patientUntil() &&
				!f.leftHint(c, rec.put.to) && f.keptItsPlace(c, rec.put.to) && !f.troubled(later.Process, c.At, rec.put.to) {
				r.Failf(Turn, "%s's %s began at %v and got %v at %v, before %s, which had waited since %v",
					later.Process, later.Op, later.At, rec.Grant, rec.put.to, c.ID, c.At)
			}
		}
	}
}

// keptItsPlace reports whether nothing had happened by a time that may cost a waiter its hints: trouble, the end of its
// worker's lease, or one of its names standing free, either while its watch was silent or while it waited for another name.
func (f *facts) keptItsPlace(c *call, by history.Time) bool {
	if f.troubled(c.Process, c.At, by) || slices.ContainsFunc(f.byKind[history.LeaseEnd], func(e history.Event) bool {
		return f.made(e.Lease).Process == c.Process && f.endedEarly(e.Lease, window{c.At, by})
	}) {
		return false
	}
	silent := slices.ContainsFunc(f.byKind[history.Fault], func(e history.Event) bool {
		kind, target, _ := strings.Cut(e.Detail, " ")
		worker, _, _ := strings.Cut(target, " ")
		return (kind == "silence-watches" || kind == "compact-watches") && worker == c.Process && e.Start <= by && e.At >= c.At
	})
	return c.Op != history.OpDoAll && !silent || !slices.ContainsFunc(c.Names, func(name string) bool {
		var free time.Duration
		for _, w := range f.freeSpans(name) {
			free += max(0, min(w.to, by).Sub(max(w.from, c.At)))
		}
		return free >= outwaited
	})
}

// leftHint reports whether, shortly before a time, a call's name had the hint of a worker that had died or met trouble, or
// a hint that went only with its lease. That hint may have outlasted its wait, and so have kept the call from becoming the
// runner-up.
func (f *facts) leftHint(c *call, by history.Time) bool {
	for _, e := range slices.Backward(f.byKind[history.Hint]) {
		if e.Grant.Name != c.Grant.Name || e.At > by {
			continue
		}
		if owner := f.made(e.Lease).Process; owner != "" && (f.signs[owner].to < by || f.troubled(owner, c.At, by)) {
			return true
		}
		if slices.ContainsFunc(f.byLease[e.Lease], func(end history.Event) bool {
			return end.Kind == history.LeaseEnd && end.At <= by && end.At >= by.Add(-takesItsPlace)
		}) {
			return true
		}
		if e.At < by.Add(-takesItsPlace) {
			break
		}
	}
	return false
}

// freeSpans returns the times in which a name had no record.
func (f *facts) freeSpans(name string) (spans []window) {
	var from history.Time
	for _, rec := range f.byName[name] {
		if rec.put.from > from {
			spans = append(spans, window{from, rec.put.from})
		}
		from = rec.end.to
	}
	return append(spans, window{from, never})
}

// checkIdleNames finds the names that stood free while a calm call waited for them alone. One hint may cause that for about
// a second, and only once.
func checkIdleNames(f *facts, r *Report) {
	delayed := map[history.Grant]string{} // by a hint's name and revision, the call that it first delayed
	for _, c := range f.calls {
		if !c.waits() || len(c.Names) != 1 {
			continue
		}
		for _, free := range f.freeSpans(c.Grant.Name) {
			from, to := max(free.from, c.At), min(free.to, c.ret.At)
			if to.Sub(from) < outwaited {
				continue
			}
			hint, longest := f.longestIdle(c, from, to)
			if longest > mostDelay {
				r.Failf(Turn, "%s was free by %v, and %s waited for it through %v of calm, until it was still free at %v",
					c.Grant.Name, from, c.ID, longest, to)
			}
			served := c.granted() && to == free.to && to <= c.patientUntil() && f.byGrant[c.ret.Grant] != nil &&
				f.byGrant[c.ret.Grant].put.from == to
			if !served || hint.Token == 0 || f.troubled(c.Process, c.At, to) {
				continue
			}
			if r.Outwaited++; delayed[hint] != "" {
				r.Failf(Turn, "the hint of %s from revision %d delayed %s, and then %s too, which was served at %v",
					hint.Name, hint.Token, delayed[hint], c.ID, to)
			}
			delayed[hint] = c.ID
		}
	}
}

// longestIdle returns the longest calm of a call's worker within a span, in which the name's hint did not change. It also
// returns the hint at the end of the span, whose token is its revision, or 0 if there was none.
func (f *facts) longestIdle(c *call, from, to history.Time) (hint history.Grant, longest time.Duration) {
	for _, e := range f.byKind[history.Hint] {
		if e.Grant.Name != c.Grant.Name || e.At >= to {
			continue
		}
		if e.At > from {
			longest, from = max(longest, f.longestCalm(c.Process, from, e.At)), e.At
		}
		if hint = e.Grant; e.Lease != 0 {
			hint.Token = etcdlock.Token(e.Revision)
		}
	}
	return hint, max(longest, f.longestCalm(c.Process, from, to))
}
