package check

import (
	"cmp"
	"slices"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

const (
	// prompt is how long the library may take over anything while its worker is calm. It allows for a wait between retries.
	prompt = 2 * time.Second
	// slowKeepAlive is to a keepalive what the workload's limit for a Trouble is to other requests.
	slowKeepAlive = 250 * time.Millisecond
)

// gatherTroubles finds, for each worker, the spans in which it was frozen, or a request of its was slow or failed.
func (f *facts) gatherTroubles() {
	for _, e := range f.byKind[history.Frozen] {
		f.stops[e.Detail] = append(f.stops[e.Detail], window{e.Start, e.At})
		f.troubles[e.Detail] = append(f.troubles[e.Detail], window{e.Start, e.At})
	}
	type request struct {
		worker string
		sent   history.Time
	}
	ended := map[request]bool{}
	for _, e := range f.byKind[history.Trouble] {
		f.troubles[e.Process] = append(f.troubles[e.Process], window{e.Start, e.At})
		ended[request{e.Process, e.Start}] = true
	}
	for _, e := range f.byKind[history.Waiting] {
		if !ended[request{e.Process, e.Start}] {
			f.troubles[e.Process] = append(f.troubles[e.Process], window{e.Start, never})
		}
	}
	for worker := range f.troubles {
		slices.SortFunc(f.troubles[worker], byStart)
		slices.SortFunc(f.stops[worker], byStart)
	}
	f.gatherRenewalTroubles()
}

func (f *facts) gatherRenewalTroubles() {
	f.renewalTroubles = map[string][]window{}
	for worker, troubles := range f.troubles {
		f.renewalTroubles[worker] = slices.Clone(troubles)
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
			f.renewalTroubles[sent.Process] = append(f.renewalTroubles[sent.Process], window{sent.At, due})
		}
	}
	for _, troubles := range f.renewalTroubles {
		slices.SortFunc(troubles, byStart)
	}
}

// withRenewals returns a copy for the rules that rest on renewals, in which a failed keepalive is trouble too.
func (f *facts) withRenewals() *facts {
	with := *f
	with.troubles = f.renewalTroubles
	return &with
}

// troubled reports whether a worker had any trouble in a span.
func (f *facts) troubled(worker string, from, to history.Time) bool {
	return slices.ContainsFunc(f.troubles[worker], func(w window) bool { return w.from <= to && w.to >= from })
}

func byStart(a, b window) int { return cmp.Compare(a.from, b.from) }

// longestCalm returns the longest part of a span in which a worker had no trouble. A library that sends nothing has
// none, so it cannot excuse itself by doing nothing.
func (f *facts) longestCalm(worker string, from, to history.Time) time.Duration {
	if to <= from {
		return 0
	}
	var longest time.Duration
	for _, trouble := range f.troubles[worker] {
		if trouble.from >= to {
			break
		}
		longest, from = max(longest, trouble.from.Sub(from)), max(from, trouble.to)
	}
	return max(longest, to.Sub(from))
}

// ran returns how much of a span a worker was not frozen for.
func (f *facts) ran(worker string, from, to history.Time) time.Duration {
	var d time.Duration
	for _, stop := range f.stops[worker] {
		if stop.from >= to {
			break
		}
		d, from = d+max(0, stop.from.Sub(from)), max(from, stop.to)
	}
	return d + max(0, to.Sub(from))
}
