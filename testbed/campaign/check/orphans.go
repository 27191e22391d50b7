package check

import (
	"slices"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

const (
	// renewalGrace is how long a running worker may take to send a keepalive that it had decided on.
	renewalGrace = time.Second
	// retriedFor is how long the library goes on with one request that gets no answer.
	retriedFor = 5 * time.Second
	// clearWait is how long a call that has given up stays for its sweep.
	clearWait = 100 * time.Millisecond
)

// checkOrphans finds the records that were kept alive for nobody. A look at etcd after the run would miss them, as by
// then they have gone with a sweep or their worker. A record whose lease is not renewed needs no rule: it lapses.
func checkOrphans(f *facts, r *Report) {
	// A grant that was sent twice can land again after its record was removed. Until the holder hears of the removal, it
	// takes that copy for its own. No renewal counts after the removal, so that ends within a TTL.
	original := map[request]history.Time{}
	for _, rec := range f.records {
		wanted := f.wantedUntil(rec)
		ttl, renewEvery := f.periods(rec.lease)
		switch {
		case rec.grant != nil:
			original[rec.request()] = min(wanted.Add(-ttl), rec.end.to).Add(ttl) // end.to may be never
		case rec.movedFrom == nil:
			r.Strays++
			if wanted = max(wanted, original[rec.request()]); wanted == 0 {
				r.Failf(Orphans, "nobody asked for %v", rec.Grant)
			}
		}

		// A worker that reaches etcd deletes the record. One that does not lets the lease end, but not under the locks
		// that it carries already.
		calm, running, troubles := prompt, ttl+renewalGrace, f
		if rec.grant == nil && rec.movedFrom == nil && !f.suspected(rec) { // Only the sweep after a renewal finds it.
			calm, running, troubles = calm+renewEvery, running+renewEvery, f.withRenewals()
		}
		since := max(wanted, rec.put.to)
		for _, e := range f.byLease[rec.lease] {
			// Client.Renew works on any record that is still there, even after its release has failed.
			if e.Kind != history.KeepAlive || e.At <= since || e.At >= rec.end.from || e.ID != "" {
				continue
			}
			overdue := func(t history.Time) bool { return f.ran(e.Process, since, t) > running }
			decided := f.decidedAt(e)
			if overdue(decided) && f.ran(e.Process, f.lastUse(rec.lease, overdue), decided) > renewalGrace ||
				troubles.longestCalm(e.Process, since, e.At) > calm {
				r.Failf(Orphans, "%s renewed %v at %v, which had been there for nobody since %v",
					e.Process, rec.Grant, e.At, since)
				break
			}
		}
	}
}

// decidedAt returns when a keepalive was due. A renewal that fails is tried again, even if its lease has been let go
// meanwhile.
func (f *facts) decidedAt(keepalive history.Event) history.Time {
	_, renewEvery := f.periods(keepalive.Lease)
	due := keepalive.At.Add(-retriedFor)
	for _, e := range f.byLease[keepalive.Lease] {
		if e.Kind == history.Promise && e.At <= keepalive.At {
			due = max(due, e.Start.Add(renewEvery))
		}
	}
	return min(due, keepalive.At)
}

// lastUse returns when the last call that asked for a record or a hint on the lease was done with it, but for those that came late.
func (f *facts) lastUse(lease int64, late func(history.Time) bool) (last history.Time) {
	for _, c := range f.calls {
		asked := func(e history.Event) bool {
			record := (e.Kind == history.Attempt || e.Kind == history.Waiting) && e.Grant == c.Grant
			hint := e.Kind == history.Claim && e.Grant.Name == c.Grant.Name
			return (record || hint) && e.Process == c.Process && c.At <= e.At && e.Start <= c.ret.At
		}
		if !c.Op.Acquires() || late(c.At) {
			continue
		}
		if rec := f.byGrant[c.ret.Grant]; c.granted() && rec != nil && rec.lease == lease {
			last = max(last, f.wantedUntil(rec))
		} else if slices.ContainsFunc(f.byLease[lease], asked) {
			last = max(last, c.ret.At)
		}
	}
	return last
}

// wantedUntil returns the last time at which somebody may have had a use for the record.
func (f *facts) wantedUntil(rec *record) history.Time {
	switch {
	case rec.detach != nil: // Only Client.Renew may keep it.
		return rec.detach.ret.At
	case rec.movedFrom != nil:
		return f.wantedUntil(rec.movedFrom)
	}
	last := rec.believed
	for _, c := range f.askers(rec) {
		last = max(last, c.ret.At)
	}
	if rec.grant == nil {
		return last
	}
	for _, c := range rec.calls {
		if c.Op != history.OpCmp {
			last = max(last, c.ret.At)
		}
		if c.Op == history.OpRelease || c.Op == history.OpDoEnd {
			return max(last, rec.grant.ret.At.Add(rec.grant.MinHold)) // later calls only repeat an old grant
		}
	}
	return max(last, f.killed[rec.grant.Process]) // Its holder never came to release it.
}

// suspected reports whether a stray was in etcd by the time that its call gave up on the request, so that the sweep which
// follows an unknown outcome had to find it. Any other is a late grant.
func (f *facts) suspected(rec *record) bool {
	askers := f.askers(rec)
	if len(askers) == 0 || askers[len(askers)-1].ret.At.Add(-clearWait) < rec.put.to {
		return false
	}
	return slices.ContainsFunc(f.byLease[rec.lease], func(e history.Event) bool {
		return e.Kind == history.Attempt && e.Grant.Name == rec.Name && e.Grant.Holder == rec.Holder &&
			e.Start >= askers[len(askers)-1].At && e.Start <= rec.put.from && e.At >= rec.put.to &&
			(e.Revision == int64(rec.Token) || e.Outcome == history.Unknown)
	})
}
