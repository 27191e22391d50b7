package check

import (
	"slices"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// checkBeliefs holds what the library told its callers against what etcd told the library. A lock's own deadline
// excuses nothing here, or a library that got deadlines wrong would excuse itself.
func checkBeliefs(f *facts, r *Report) {
	baseless := map[*record]bool{}
	for _, e := range slices.Concat(f.byKind[history.Belief], f.byKind[history.Extended]) {
		rec := f.byGrant[e.Grant]
		if rec == nil {
			continue // checkLinearizable reports it
		}
		if claim, promise := max(e.Start, e.Until), f.promised(rec.lease, e.At); claim > promise && !baseless[rec] {
			baseless[rec] = true
			r.Failf(Beliefs, "at %v %s counted on %v until %v; etcd had promised its lease until %v",
				e.Start, e.Process, e.Grant, claim, promise)
		}
	}

	rival := map[string]history.Time{} // when the first of a name's later grants returned
	for i := len(f.records) - 1; i >= 0; i-- {
		rec := f.records[i]
		endedEarly := rec.removal == byEtcd && !f.unwitnessed(rec.lease) && rec.end.to < f.promised(rec.lease, never)
		if endedEarly {
			r.EarlyEnds++
		}
		since, hasRival := rival[rec.Name]
		if rec.grant != nil && (!hasRival || rec.grant.ret.At < since) {
			rival[rec.Name] = rec.grant.ret.At
		}
		switch {
		case !hasRival || rec.believed <= since:
		case rec.removal == byCampaign:
			r.OverlapsRemoved++
		case rec.removal == byEtcd && rec.believed <= f.promised(rec.lease, never):
			r.OverlapsEarlyEnd++
		default:
			r.OverlapsUnexplained++
			r.Failf(Beliefs, "%v was believed at %v, %v after a rival's grant; it was removed by %s",
				rec.Grant, rec.believed, rec.believed.Sub(since), rec.removal)
		}
	}
}

// promised returns how long a lease had to last, by the replies that had arrived at a given time: a TTL from when the
// request was sent, as etcd may have started the TTL at once.
func (f *facts) promised(lease int64, by history.Time) history.Time {
	var until history.Time
	for _, e := range f.byLease[lease] {
		if e.Kind != history.Promise && e.Kind != history.Left || e.At > by {
			continue
		}
		from := e.Start
		if ended, last := f.termEnded(e); ended {
			// A deposed leader's reply promises nothing. But its successor took over after the term was last seen, and
			// gave a whole TTL to each lease that was alive.
			if from = last; last >= until {
				continue
			}
		}
		until = max(until, from.Add(e.TTL))
	}
	return until
}

// termEnded reports whether a keepalive was answered in a raft term that was over before it was sent, and if so the
// last time at which a linearizable read was sent that found no later term.
func (f *facts) termEnded(promise history.Event) (ended bool, last history.Time) {
	probes := f.probesBefore(promise.Start)
	if promise.Term == 0 || len(probes) == 0 || promise.Term >= probes[len(probes)-1].Term {
		return false, 0
	}
	for _, probe := range probes {
		if probe.Term <= promise.Term {
			last = max(last, probe.Start)
		}
	}
	return true, last
}
