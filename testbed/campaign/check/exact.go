package check

// The rules in this file and in turn.go say that the library does no less than it should, and in time. A starved machine
// would break them, so they apply only where time is exact.

import (
	"maps"
	"slices"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// An idle lease is renewed for mainIdle if it has the configured TTL, and otherwise for otherIdle.
const mainIdle, otherIdle = 10 * time.Minute, 30 * time.Second

func checkExact(f *facts, r *Report) {
	checkTurns(f, r)
	checkIdleNames(f, r)
	checkTrust(f, r)
	f = f.withRenewals()
	checkNotice(f, r)
	checkKept(f, r)
	checkGuest(f, r)
}

// checkTrust lets a Client refuse its endpoints only if a fault kept some from answering. One stray of three is outvoted.
func checkTrust(f *facts, r *Report) {
	const inquiry = retriedFor + time.Second // how long before a call one may begin, and still refuse it
	for _, e := range f.byKind[history.Distrust] {
		if !f.hazard(e.Process, e.Start.Add(-inquiry), e.At) {
			r.Failf(API, "%s at %v, though it could reach every endpoint: %s", e.Process, e.At, e.Detail)
		}
	}
}

// checkNotice allows for a silent watch, so that only the next renewal's read finds the removal. Nothing tells the holder
// of a detached grant.
func checkNotice(f *facts, r *Report) {
	for _, rec := range f.records {
		if rec.grant == nil || rec.believed <= rec.end.to {
			continue
		}
		_, renewEvery := f.periods(rec.lease)
		if calm := f.longestCalm(rec.grant.Process, rec.end.to.Add(renewEvery), rec.believed); calm > prompt {
			r.Failf(Notice, "%s still counted on %v at %v, after %v of calm; it had been gone since %v",
				rec.grant.Process, rec.Grant, rec.believed, calm, rec.end.to)
		}
	}
}

// checkKept looks at the locks that were lost with all their records in place. Only a deadline can do that, and then a
// renewal has been due for nine tenths of a TTL less a renewal period. Or else a Detach had an unknown outcome.
func checkKept(f *facts, r *Report) {
	validUntil := map[history.Grant]history.Time{}
	for _, e := range f.byKind[history.Belief] {
		validUntil[e.Grant] = max(validUntil[e.Grant], e.Until)
	}
	for _, e := range f.byKind[history.Loss] {
		rec := f.byGrant[e.Grant]
		if rec == nil || rec.grant == nil || slices.ContainsFunc(f.records, func(other *record) bool {
			return other.grant != nil && other.grant.ID == rec.grant.ID && other.movedTo == nil && other.end.from <= e.At
		}) || slices.ContainsFunc(rec.calls, func(c *call) bool {
			return c.Op == history.OpDetach && c.At <= e.At && f.troubled(c.Process, c.At, e.At)
		}) {
			continue
		}
		ttl, renewEvery := f.periods(rec.lease)
		due := e.At.Add(renewEvery - ttl/10*9)
		switch until, calm := validUntil[e.Grant], f.longestCalm(e.Process, due, e.At); {
		case e.At < until:
			r.Failf(Kept, "%s lost %v at %v, with its record in place and valid until %v", e.Process, e.Grant, e.At, until)
		case calm > prompt:
			r.Failf(Kept, "%s lost %v at %v, with its record in place and %v of calm to renew it in",
				e.Process, e.Grant, e.At, calm)
		case !f.hazard(e.Process, due, e.At):
			r.Failf(Kept, "%s lost %v at %v, with its record in place, though a new connection could have renewed it",
				e.Process, e.Grant, e.At)
		}
	}
}

// hazard reports whether a fault in a span may have cost a worker a lock. Silent connections and a stray cluster are
// trouble, but no hazard.
func (f *facts) hazard(worker string, from, to history.Time) bool {
	return slices.ContainsFunc(f.byKind[history.Hazard], func(e history.Event) bool {
		return (e.Detail == "" || e.Detail == worker) && e.Start <= to && e.Until >= from
	})
}

// checkGuest counts the leases that each worker let end for no reason of their own. Each minimum hold may add one.
func checkGuest(f *facts, r *Report) {
	ended, allowed := map[string][]int64{}, map[string]int{}
	for _, lease := range slices.Sorted(maps.Keys(f.byLease)) {
		if worker := f.made(lease).Process; worker != "" && !f.mayEnd(lease) {
			ended[worker] = append(ended[worker], lease)
		}
	}
	for _, e := range f.byKind[history.Call] {
		if e.MinHold > 0 {
			allowed[e.Process]++
		}
	}
	for _, worker := range slices.Sorted(maps.Keys(ended)) {
		if len(ended[worker]) > allowed[worker] {
			r.Failf(Guest, "%s let the leases %x end early, with no Close, Detach or trouble; minimum holds explain %d",
				worker, ended[worker], allowed[worker])
		}
	}
}

// mayEnd reports whether a lease was made for a Detach, had long been idle or was ended by etcd, or its worker died, had
// trouble or closed a Client in its life. That life lasts until a TTL after its last promise.
func (f *facts) mayEnd(lease int64) bool {
	made := f.made(lease)
	worker, life, used, idle := made.Process, window{from: made.Start}, made.Start, otherIdle
	if made.TTL == f.cfg.TTL {
		idle = mainIdle
	}
	for _, e := range f.byLease[lease] {
		switch e.Kind {
		case history.Promise:
			life.to = e.At.Add(made.TTL)
		case history.Attempt:
			used = e.Start
		}
	}
	return life.to.Sub(used) >= idle || f.endedEarly(lease, life) ||
		f.signs[worker].to <= life.to || f.troubled(worker, life.from, life.to) ||
		slices.ContainsFunc(f.calls, func(c *call) bool {
			return c.Process == worker && (c.Op == history.OpClose && c.At <= life.to && c.ret.At >= life.from ||
				c.Op == history.OpDetach && c.At <= made.Start && c.ret.At >= made.At)
		})
}

// endedEarly reports whether etcd ended a lease within a span, and before its promise had run out.
func (f *facts) endedEarly(lease int64, within window) bool {
	return slices.ContainsFunc(f.byLease[lease], func(e history.Event) bool {
		return e.Kind == history.LeaseEnd && e.At >= within.from && e.At <= within.to && e.At < f.promised(lease, never)
	})
}
