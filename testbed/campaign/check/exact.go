package check

// The rules in this file say that the library does no less than it should, and in time. A starved machine would break
// them, so they apply only where time is exact.

import (
	"maps"
	"slices"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

const (
	// slowKeepAlive is to a keepalive what the workload's limit for a Trouble is to other requests.
	slowKeepAlive = 250 * time.Millisecond
	// trimEvery is a third of the usual time between the ends of a Client's idle leases, which has jitter, and is
	// shorter if they are many.
	trimEvery = 10 * time.Second
)

func checkExact(f *facts, cfg Config, r *Report) {
	f = f.withKeepAliveTroubles()
	checkNotice(f, cfg, r)
	checkKept(f, cfg, r)
	checkGuest(f, cfg, r)
}

// withKeepAliveTroubles returns a copy in which it is also trouble if a keepalive got no prompt answer that counts.
func (f *facts) withKeepAliveTroubles() *facts {
	with := *f
	with.troubles = map[string][]window{}
	for worker, troubles := range f.troubles {
		with.troubles[worker] = slices.Clone(troubles)
	}
	for _, sent := range f.byKind[history.KeepAlive] {
		due := sent.At.Add(slowKeepAlive)
		if !slices.ContainsFunc(f.byLease[sent.Lease], func(e history.Event) bool {
			if e.Kind != history.Promise || e.Start < sent.At || e.At > due {
				return false
			}
			deposed, _ := f.termEnded(e)
			return !deposed
		}) {
			with.troubles[sent.Process] = append(with.troubles[sent.Process], window{sent.At, due})
		}
	}
	for _, troubles := range with.troubles {
		slices.SortFunc(troubles, byStart)
	}
	return &with
}

// checkNotice allows for a silent watch, so that only the next renewal's read finds the removal. Nothing tells the holder
// of a detached grant.
func checkNotice(f *facts, cfg Config, r *Report) {
	for _, rec := range f.records {
		if rec.grant == nil || rec.believed <= rec.end.to || rec.detached() {
			continue
		}
		if calm := f.longestCalm(rec.grant.Process, rec.end.to.Add(cfg.RenewEvery), rec.believed); calm > prompt {
			r.Failf(Notice, "%s still counted on %v at %v, after %v of calm; it had been gone since %v",
				rec.grant.Process, rec.Grant, rec.believed, calm, rec.end.to)
		}
	}
}

// checkKept looks at the locks that were lost with all their records in place. Only a deadline can do that, and then a
// renewal has been due for nine tenths of a TTL less a renewal period.
func checkKept(f *facts, cfg Config, r *Report) {
	validUntil := map[history.Grant]history.Time{}
	for _, e := range f.byKind[history.Belief] {
		validUntil[e.Grant] = max(validUntil[e.Grant], e.Until)
	}
	for _, e := range f.byKind[history.Loss] {
		rec := f.byGrant[e.Grant]
		if rec == nil || rec.grant == nil || slices.ContainsFunc(f.records, func(other *record) bool {
			return other.grant != nil && other.grant.ID == rec.grant.ID && other.end.from <= e.At
		}) {
			continue
		}
		if until := validUntil[e.Grant]; e.At < until {
			r.Failf(Kept, "%s lost %v at %v, with its record in place and valid until %v", e.Process, e.Grant, e.At, until)
		} else if calm := f.longestCalm(e.Process, e.At.Add(cfg.RenewEvery-cfg.TTL/10*9), e.At); calm > prompt {
			r.Failf(Kept, "%s lost %v at %v, with its record in place and %v of calm to renew it in",
				e.Process, e.Grant, e.At, calm)
		}
	}
}

// checkGuest counts the leases that each worker let end for no reason of their own. Each minimum hold may add one, and
// so does the trimming of idle leases.
func checkGuest(f *facts, cfg Config, r *Report) {
	ended, allowed := map[string]int{}, map[string]int{}
	for lease := range f.byLease {
		if worker, life := f.leaseLife(lease, cfg.TTL); worker != "" && !f.mayEnd(worker, lease, life) {
			ended[worker]++
		}
	}
	for _, e := range f.byKind[history.Call] {
		if e.MinHold > 0 {
			allowed[e.Process]++
		}
	}
	for _, worker := range slices.Sorted(maps.Keys(ended)) {
		signs := f.signs[worker]
		if most := allowed[worker] + int(signs.to.Sub(signs.from)/trimEvery); ended[worker] > most {
			r.Failf(Guest, "%s let %d leases end with no Close, Detach or trouble; minimum holds and trimming explain %d",
				worker, ended[worker], most)
		}
	}
}

// leaseLife returns the worker that was granted a lease, if any, and the time from then until a TTL after its last promise.
func (f *facts) leaseLife(lease int64, ttl time.Duration) (worker string, life window) {
	for _, e := range f.byLease[lease] {
		if e.Kind == history.Promise {
			if worker == "" {
				worker, life.from = e.Process, e.Start
			}
			life.to = e.At.Add(ttl)
		}
	}
	return worker, life
}

// mayEnd reports whether a lease went with a detached grant, or its worker died, had trouble or closed a Client in its life.
func (f *facts) mayEnd(worker string, lease int64, life window) bool {
	return f.signs[worker].to <= life.to || f.longestCalm(worker, life.from, life.to) < life.to.Sub(life.from) ||
		slices.ContainsFunc(f.records, func(rec *record) bool { return rec.lease == lease && rec.detached() }) ||
		slices.ContainsFunc(f.calls, func(c *call) bool {
			return c.Op == history.OpClose && c.Process == worker && c.At <= life.to && c.ret.At >= life.from
		})
}
