package hedge

import (
	"context"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock/internal/task"
)

// A Hedger holds what all requests on one connection have learnt: whether etcd is answering, and how fast. Set its
// exported fields before its first use.
type Hedger struct {
	// Delay is how long an attempt runs before it counts as slow.
	Delay time.Duration
	// Tasks owns the goroutines of hedged attempts and of probes.
	Tasks *task.Group
	// Probe makes a request that costs etcd little, and that it answers only when it can also serve writes.
	Probe func(context.Context) error
	// Closed, if set, reports whether the connection has been closed for good.
	Closed func() bool
	// HasPassword is true if the etcd client can replace an auth token that has been refused.
	HasPassword bool

	mu         sync.Mutex
	newest     time.Time // when the newest attempt to be answered was sent
	answeredAt time.Time
	slowest    time.Duration // the longest round trip of late
	slowestAt  time.Time
	term       uint64
	electedAt  time.Time // when the latest raft term was first seen
	probedAt   time.Time
	silentAt   time.Time     // of the first probe since the latest answer
	probed     chan struct{} // closed when a probe is answered
}

// Silence returns the time since etcd's latest answer, or since began if that is shorter.
func (h *Hedger) Silence(began time.Time) time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	return min(time.Since(began), time.Since(h.answeredAt))
}

// SawTerm takes the raft term of an answer. A new term resets the longest round trip, because requests that waited out
// an election are no sign of a backlog.
func (h *Hedger) SawTerm(term uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.term != 0 && term > h.term {
		h.slowest, h.electedAt = 0, time.Now()
	}
	h.term = max(h.term, term)
}

// answered reports whether an attempt ended with etcd's answer, which may be a permanent error, and notes when.
func (h *Hedger) answered(sent time.Time, err error) bool {
	if Transient(err) {
		return false
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	h.answeredAt = now
	if sent.After(h.newest) {
		h.newest = sent
	}
	if took := now.Sub(sent); !sent.Before(h.electedAt) && (took >= h.slowest || now.Sub(h.slowestAt) > 3*h.Delay) {
		h.slowest, h.slowestAt = took, now
	}
	return true
}

// overtaken reports whether a request that was sent later has been answered. grace is how much longer to wait before
// hedging the earlier request. It is near zero on a quick cluster, and longer when etcd is working off a backlog, in
// which reads overtake writes.
func (h *Hedger) overtaken(sent time.Time) (grace time.Duration, ok bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return min(h.slowest, h.Delay*3/2), h.newest.After(sent)
}

// probe finds out whether etcd is answering, and returns a channel that is closed once it is. All slow requests share
// the probes, which grow rarer as the silence grows longer.
func (h *Hedger) probe(ctx context.Context) <-chan struct{} {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.probed == nil {
		h.probed = make(chan struct{})
	}
	sent := time.Now()
	if !h.silentAt.After(h.answeredAt) || sent.Sub(h.probedAt) > Timeout {
		h.silentAt = sent
	}
	if sent.Sub(h.probedAt) >= min(max(h.Delay/2, sent.Sub(h.silentAt)/5), Timeout/5) {
		h.probedAt = sent
		h.Tasks.Go(func() {
			if !h.answered(sent, h.Probe(ctx)) {
				return
			}
			h.mu.Lock()
			defer h.mu.Unlock()
			if h.probed != nil {
				close(h.probed)
				h.probed = nil
			}
		})
	}
	return h.probed
}

func (h *Hedger) closed() bool { return h.Closed != nil && h.Closed() }
