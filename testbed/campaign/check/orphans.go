package check

import (
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// renewalGrace is how long a running worker may take to send a keepalive that it had decided on.
const renewalGrace = time.Second

// checkOrphans finds the records that would outlive their owner's interest by more than a lease. A look at etcd after
// the run would miss them, as by then they have gone with their worker or its last lock.
func checkOrphans(f *facts, cfg Config, r *Report) {
	believed := map[history.Grant]history.Time{}
	for _, e := range f.byKind[history.Belief] {
		believed[e.Grant] = e.At
	}
	// A grant that was sent twice can land again after its record was removed. Until the holder hears of the removal it
	// renews the lease, and so that copy too. No renewal counts after the removal, so that ends within a TTL.
	type request struct {
		lease        int64
		name, holder string
	}
	latest, original := map[int64]*record{}, map[request]history.Time{}
	for _, rec := range f.records {
		if prev := latest[rec.lease]; prev != nil && (prev.endRev == 0 || prev.endRev > int64(rec.Token)) {
			r.Failf(Orphans, "lease %x carried both %v and %v", rec.lease, prev.Grant, rec.Grant)
		}
		latest[rec.lease] = rec

		wanted, req := max(believed[rec.Grant], f.lastCallFor(rec)), request{rec.lease, rec.Name, rec.Holder}
		if rec.grant != nil {
			original[req] = min(wanted-history.Time(cfg.TTL), rec.end.to) + history.Time(cfg.TTL) // end.to may be never
		} else {
			r.Strays++
			wanted = max(wanted, original[req])
			if wanted == 0 {
				r.Failf(Orphans, "nobody asked for %v", rec.Grant)
			}
		}
		for _, e := range f.byLease[rec.lease] {
			stored := rec.put.to < e.At && e.At < rec.end.from
			if e.Kind == history.KeepAlive && stored && f.ran(e.Process, wanted, e.At) > renewalGrace {
				r.Failf(Orphans, "%s renewed %v at %v, which nobody had wanted since %v", e.Process, rec.Grant, e.At, wanted)
				break
			}
		}
	}
}

// lastCallFor returns the end of the last call that may have had a use for the record.
func (f *facts) lastCallFor(rec *record) history.Time {
	var last history.Time
	for _, c := range rec.calls {
		last = max(last, c.ret.At)
	}
	if rec.grant != nil {
		return max(last, rec.grant.ret.At)
	}
	for _, c := range f.calls {
		if c.Op.Acquires() && c.Grant.Name == rec.Name && c.Grant.Holder == rec.Holder && c.At <= rec.put.to {
			last = max(last, c.ret.At)
		}
	}
	return last
}

// ran returns how much of a span a worker was not frozen for.
func (f *facts) ran(worker string, from, to history.Time) time.Duration {
	d := to.Sub(from)
	for _, e := range f.byKind[history.Frozen] {
		if e.Detail == worker {
			d -= max(0, min(e.At, to).Sub(max(e.Start, from)))
		}
	}
	return d
}
