package check

import "github.com/etcdlock/etcdlock/testbed/campaign/history"

// checkExclusive sees that whoever renews a grant keeps no other lock alive. So a detached grant has its lease to itself,
// and Client.Renew extends no lease that is shared.
func checkExclusive(f *facts, r *Report) {
	carried := map[int64][]*record{}
	for _, rec := range f.records {
		if rec.detach != nil {
			r.Detached++
			r.Reuses += min(1, len(carried[rec.lease]))
		}
		for _, other := range carried[rec.lease] {
			switch {
			case !other.storedAt(int64(rec.Token)):
			case rec.detach != nil || other.detach != nil:
				r.Failf(Exclusive, "lease %x carried both %v and %v", rec.lease, other.Grant, rec.Grant)
			case rec.grant != nil && other.grant != nil && rec.grant.ID != other.grant.ID:
				r.Sharings++
			}
		}
		carried[rec.lease] = append(carried[rec.lease], rec)
	}

	renews := map[string]*call{}
	for _, c := range f.calls {
		if c.Op == history.OpRenew {
			renews[c.ID] = c
		}
	}
	for _, e := range f.byKind[history.KeepAlive] {
		c := renews[e.ID]
		if c == nil {
			continue
		}
		for _, other := range carried[e.Lease] {
			if other.Name != c.Grant.Name && other.grant != nil && other.grant.ret.At < c.At && other.end.from > e.At {
				r.Failf(Exclusive, "%s's Renew of %v extended %v too, at %v", c.Process, c.Grant, other.Grant, e.At)
			}
		}
	}
}
