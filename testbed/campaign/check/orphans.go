package check

import (
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

const (
	// renewalGrace is how long a running worker may take to send a keepalive that it had decided on.
	renewalGrace = time.Second
	// retriedFor is how long the library goes on with one request that gets no answer.
	retriedFor = 5 * time.Second
	// A lease in use is swept every sweepTTLs, and an idle one ever less often, down to once in idleSweepTTLs.
	sweepTTLs, idleSweepTTLs = 3, 30
)

// checkOrphans finds the records that were kept alive for nobody. A look at etcd after the run would miss them, as by
// then they have gone with a sweep or their worker. A record whose lease is not renewed needs no rule: it lapses.
func checkOrphans(f *facts, cfg Config, r *Report) {
	// A grant that was sent twice can land again after its record was removed. Until the holder hears of the removal, it
	// takes that copy for its own. No renewal counts after the removal, so that ends within a TTL.
	original := map[request]history.Time{}
	for _, rec := range f.records {
		wanted := f.wantedUntil(rec)
		switch {
		case rec.grant != nil:
			original[rec.request()] = min(wanted.Add(-cfg.TTL), rec.end.to).Add(cfg.TTL) // end.to may be never
		case rec.movedFrom == nil:
			r.Strays++
			if wanted = max(wanted, original[rec.request()]); wanted == 0 {
				r.Failf(Orphans, "nobody asked for %v", rec.Grant)
			}
		}

		// A worker that reaches etcd deletes the record. One that does not lets the lease end, but not under the locks
		// that it carries already.
		calm, running := prompt, cfg.TTL+renewalGrace
		if cfg.Doubles && rec.grant == nil && !f.suspected(rec) {
			sweep := f.sweepDelay(rec, cfg.TTL)
			calm, running = calm+sweep, running+2*sweep // one sweep may fail
		}
		since := max(wanted, rec.put.to)
		for _, e := range f.byLease[rec.lease] {
			if e.Kind != history.KeepAlive || e.At <= since || e.At >= rec.end.from || f.askedFor(e) {
				continue
			}
			overdue := func(t history.Time) bool { return f.ran(e.Process, since, t) > running }
			decided := f.decidedAt(e, cfg)
			if overdue(decided) && f.ran(e.Process, f.lastUse(rec.lease, overdue), decided) > renewalGrace ||
				f.longestCalm(e.Process, since, e.At) > calm+f.quotaPause(e, since, cfg) {
				r.Failf(Orphans, "%s renewed %v at %v, which had been there for nobody since %v",
					e.Process, rec.Grant, e.At, since)
				break
			}
		}
	}
}

// decidedAt returns when a keepalive was due, if the renewal period is known. One that a cut link holds up is sent
// with the rest of its batch, even if its lease has been let go meanwhile.
func (f *facts) decidedAt(keepalive history.Event, cfg Config) history.Time {
	if cfg.RenewEvery == 0 {
		return keepalive.At
	}
	due := keepalive.At.Add(-retriedFor)
	for _, e := range f.byLease[keepalive.Lease] {
		if e.Kind == history.Promise && e.At <= keepalive.At {
			due = max(due, e.Start.Add(cfg.RenewEvery))
		}
	}
	return min(due, keepalive.At)
}

// quotaPause returns the renewal period if a full quota refused a write of a keepalive's worker, from a TTL before since.
// The guard cannot be raised then, and a clean-up that is refused for good tries only once in each period.
func (f *facts) quotaPause(keepalive history.Event, since history.Time, cfg Config) time.Duration {
	for _, e := range f.byKind[history.FailedTxn] {
		if e.Process == keepalive.Process && e.At >= since.Add(-cfg.TTL) && e.At <= keepalive.At &&
			strings.Contains(e.Detail, rpctypes.ErrNoSpace.Error()) {
			return cfg.RenewEvery
		}
	}
	return 0
}

// askedFor reports whether a keepalive was sent during a Client.Renew of a record on its lease. That works on any record
// that is still there, even after its release has failed.
func (f *facts) askedFor(keepalive history.Event) bool {
	return slices.ContainsFunc(f.calls, func(c *call) bool {
		if c.Op != history.OpRenew || c.Process != keepalive.Process || keepalive.At < c.At || c.ret.At < keepalive.At {
			return false
		}
		rec := f.byGrant[c.Grant]
		return rec != nil && rec.lease == keepalive.Lease
	})
}

// sweepDelay returns how long after a record was put its lease's next sweep may come. That goes with a renewal.
func (f *facts) sweepDelay(rec *record, ttl time.Duration) time.Duration {
	var idle time.Duration
	for _, e := range f.byLease[rec.lease] {
		if e.Kind == history.Attempt && e.At <= rec.put.to {
			idle = rec.put.to.Sub(e.At)
		}
	}
	return min(max(sweepTTLs*ttl, idle), idleSweepTTLs*ttl) + ttl/3
}

// lastUse returns when the last call that asked for a record on the lease was done with it, but for those that came late.
func (f *facts) lastUse(lease int64, late func(history.Time) bool) (last history.Time) {
	for _, c := range f.calls {
		asked := func(e history.Event) bool {
			return (e.Kind == history.Attempt || e.Kind == history.Waiting) &&
				e.Process == c.Process && e.Grant == c.Grant && c.At <= e.At && e.Start <= c.ret.At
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
	if rec.movedFrom != nil {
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
	if !rec.detached() { // Its holder never came to release it.
		last = max(last, f.killed[rec.grant.Process])
	}
	return last
}

// suspected reports whether a stray's worker had cause to look for it: etcd had told of it, or its latest request for
// that record had an unknown outcome.
func (f *facts) suspected(rec *record) bool {
	unknown := false
	for _, e := range f.byLease[rec.lease] {
		if e.Kind == history.Attempt && e.Start <= rec.put.to && e.Grant.Name == rec.Name && e.Grant.Holder == rec.Holder {
			if e.Revision == int64(rec.Token) {
				return true
			}
			unknown = e.Outcome == history.Unknown
		}
	}
	return unknown
}

// checkExclusive holds a lock that can be detached to a lease of its own. Whoever renews it would keep the other alive.
func checkExclusive(f *facts, r *Report) {
	owned := map[int64][]*record{}
	for _, rec := range f.records {
		if rec.grant == nil {
			continue
		}
		for _, other := range owned[rec.lease] {
			overlap := rec.grant.ret.At <= other.heldUntil() && other.grant.ret.At <= rec.heldUntil()
			switch {
			case !overlap || rec.grant.ID == other.grant.ID:
			case rec.grant.Shared && other.grant.Shared:
				r.Sharings++
			default:
				r.Failf(Exclusive, "lease %x carried both %v and %v", rec.lease, other.Grant, rec.Grant)
			}
		}
		owned[rec.lease] = append(owned[rec.lease], rec)
	}
}

// heldUntil returns the last time at which a granted record was known to be held. A detached one keeps its lease.
func (rec *record) heldUntil() history.Time {
	if rec.detached() {
		return never
	}
	return max(rec.grant.ret.At, rec.believed)
}

func (rec *record) detached() bool {
	return slices.ContainsFunc(rec.calls, func(c *call) bool { return c.Op == history.OpDetach && c.ret.Outcome == history.OK })
}
