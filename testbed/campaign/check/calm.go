package check

import (
	"cmp"
	"slices"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// prompt is how long the library may take over anything while its worker is calm. It allows for a wait between retries.
const prompt = 2 * time.Second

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
