package check

import (
	"slices"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// A cause is why a record went.
type cause string

const (
	notRemoved cause = ""
	byRelease  cause = "its release"
	byCampaign cause = "the campaign"
	byEtcd     cause = "etcd, with its lease"
	byCleanUp  cause = "the clean-up of a stray"
	byMove     cause = "its move to another lease"
	byNobody   cause = "nobody who had the right"
)

func (f *facts) causeOfRemoval(rec *record) cause {
	expired := f.wentWithLease(rec) && !f.onLease(rec.lease, history.Revoke, rec.end.to)
	switch {
	case rec.endRev == 0:
		return notRemoved
	case rec.movedTo != nil:
		if rec.mayMove() {
			return byMove
		}
		return byNobody
	case expired && !f.unwitnessed(rec.lease):
		return byEtcd
	case slices.ContainsFunc(f.byKind[history.Remove], func(e history.Event) bool {
		return e.Grant == rec.Grant && e.At <= rec.end.to
	}):
		return byCampaign
	case expired:
		return byEtcd
	case slices.ContainsFunc(rec.calls, func(c *call) bool {
		// Client.Release knows nothing but what etcd tells it, so its ErrLost says that it deleted nothing. It cannot
		// know of a copy whose answer the etcd client kept from it.
		denied := c.Op == history.OpReleaseGrant && c.ret.Outcome == history.Lost && !f.during(c, history.Resent)
		gaveUp := c.Op == history.OpDetach && c.ret.Outcome != history.OK // after an unknown outcome
		return (c.Op.Releases() || gaveUp) && c.At <= rec.end.to && !denied
	}):
		return byRelease
	case !rec.given():
		return byCleanUp
	}
	return byNobody
}

// mayMove reports whether a record's holder had the right to write it again.
func (rec *record) mayMove() bool {
	return rec.grant != nil && rec.movedTo.Holder == rec.Holder && slices.ContainsFunc(rec.calls, func(c *call) bool {
		return (c.Op == history.OpDetach || c.Op.Releases() && rec.grant.MinHold > 0) && c.At <= rec.end.to
	})
}

// wentWithLease tells the end of a lease from a delete, which look alike to a watch. The observer hangs a key of its
// own on every lease, and only the lease's end takes both keys in one revision.
func (f *facts) wentWithLease(rec *record) bool {
	for _, e := range f.byLease[rec.lease] {
		if e.Kind == history.LeaseEnd && e.Revision == rec.endRev {
			return true
		}
	}
	return f.unwitnessed(rec.lease)
}

// unwitnessed reports whether a lease ended before the observer could reach it.
func (f *facts) unwitnessed(lease int64) bool { return !f.onLease(lease, history.Witnessed, never) }

func checkRemovals(f *facts, r *Report) {
	for _, rec := range f.records {
		if rec.removal == byNobody {
			r.Failf(Removals, "%v went at revision %d, by %v: not by its own release, the campaign or an expiry",
				rec.Grant, rec.endRev, rec.end.to)
		}
	}
}
