package check

import "github.com/etcdlock/etcdlock/testbed/campaign/history"

// checkObserve follows each Observe through etcd's revisions, giving each yield the earliest one that fits it.
func checkObserve(f *facts, r *Report) {
	yields := map[string][]history.Event{}
	for _, e := range f.byKind[history.Observed] {
		yields[e.ID] = append(yields[e.ID], e)
		r.Observed++
	}
	for _, c := range f.calls {
		if c.Op != history.OpObserve {
			continue
		}
		var revision int64 // it starts from "now"
		if probes := f.probesBefore(c.At); len(probes) > 0 {
			revision = probes[len(probes)-1].Revision
		}
		f.checkCaughtUp(c, nil, yields[c.ID], r)
		for i, e := range yields[c.ID] {
			next, ok := f.earliestFit(c.Grant.Name, e, revision)
			if !ok {
				r.Failf(Observe, "%s was shown %s as %v at %v, which it had not been since revision %d",
					c.Process, c.Grant.Name, e.Grant, e.At, revision)
				break
			}
			revision = next
			f.checkCaughtUp(c, &e, yields[c.ID][i+1:], r)
		}
	}
}

// earliestFit returns the first revision, from a given one on, at which a name was as a yield showed it.
func (f *facts) earliestFit(name string, yield history.Event, revision int64) (int64, bool) {
	if yield.Grant.Token != 0 {
		rec := f.byGrant[yield.Grant]
		revision = max(revision, int64(yield.Grant.Token))
		return revision, rec != nil && rec.Name == name && rec.storedAt(revision)
	}
	for _, rec := range f.byName[name] {
		if rec.storedAt(revision) {
			if rec.end.from > yield.At {
				return 0, false
			}
			revision = rec.endRev
		}
	}
	return revision, true
}

// checkCaughtUp fails if what was last shown, which may be nothing, stayed wrong through a calm.
func (f *facts) checkCaughtUp(c *call, shown *history.Event, later []history.Event, r *Report) {
	from, to := c.At, c.ret.At
	if len(later) > 0 {
		to = later[0].At
	}
	wrong := []window{{from, never}}
	if shown != nil {
		from, wrong = max(shown.At, shown.Until), nil
		for _, rec := range f.byName[c.Grant.Name] {
			if rec.Grant == shown.Grant {
				wrong = append(wrong, window{rec.end.to, never})
			} else if shown.Grant.Token == 0 {
				wrong = append(wrong, window{rec.put.to, rec.end.from})
			}
		}
	}
	for _, w := range wrong {
		if f.longestCalm(c.Process, max(from, w.from), min(to, w.to)) > prompt {
			r.Failf(Observe, "%s's view of %s was out of date from %v to %v",
				c.Process, c.Grant.Name, max(from, w.from), min(to, w.to))
		}
	}
}
