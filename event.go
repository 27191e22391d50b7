package etcdlock

import (
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock/internal/hedge"
)

const (
	// maxQueuedEvents bounds the memory that a slow OnEvent may cost.
	maxQueuedEvents = 1 << 16
	// closeGrace is how long events may go on after Close.
	closeGrace = time.Second
)

// EventKind says what happened. Its values are few and fixed, so they suit a metric's label.
type EventKind string

// Each [Lock] has one EventGranted, and then one EventReleased or EventLost unless it is detached or its Client is
// closed first. The same goes for each name that [Client.Do], [Client.DoAll] or [Client.DoAny] takes. [Client.Renew]
// and [Client.Release] also report their results as events.
const (
	EventGranted       EventKind = "granted"
	EventRefused       EventKind = "refused" // once for each other grant that a call finds holding the lock
	EventRenewed       EventKind = "renewed"
	EventRenewalFailed EventKind = "renewal failed" // a Lock is still held, and tries again; Client.Renew does not
	EventReleased      EventKind = "released"       // with an Err if etcd did not confirm it
	EventLost          EventKind = "lost"
)

// Event is something that happened to a lock. See [Config.OnEvent].
type Event struct {
	Kind EventKind
	// Grant identifies the lock. For EventRefused it has the caller's holder and no token, and Err is the [*HeldError].
	Grant Grant
	// Waited is the time since the acquire began, for a grant or a refusal.
	Waited time.Duration
	// Held is the time since the grant, for the later events of a [Lock].
	Held time.Duration
	// Err says why, when something went wrong.
	Err error
	// Dropped is how many events were discarded just before this event, because 65,536 were already waiting for OnEvent.
	Dropped int
}

// LogValue gives [log/slog] the fields that are set, as a group.
func (e Event) LogValue() slog.Value {
	attrs := []slog.Attr{
		slog.String("kind", string(e.Kind)), slog.String("name", e.Grant.Name), slog.String("holder", e.Grant.Holder),
	}
	if e.Grant.Token != 0 {
		attrs = append(attrs, slog.Int64("token", int64(e.Grant.Token)))
	}
	if e.Waited != 0 {
		attrs = append(attrs, slog.Duration("waited", e.Waited))
	}
	if e.Held != 0 {
		attrs = append(attrs, slog.Duration("held", e.Held))
	}
	if e.Err != nil {
		attrs = append(attrs, slog.String("error", e.Err.Error()))
	}
	if e.Dropped != 0 {
		attrs = append(attrs, slog.Int("dropped", e.Dropped))
	}
	return slog.GroupValue(attrs...)
}

func releaseKind(err error) EventKind {
	if errors.Is(err, ErrLost) {
		return EventLost
	}
	return EventReleased
}

func renewalKind(err error) EventKind {
	switch {
	case err == nil:
		return EventRenewed
	case errors.Is(err, ErrLost):
		return EventLost
	default:
		return EventRenewalFailed
	}
}

// eventQueue stands between the Client and OnEvent, so that add never blocks.
type eventQueue struct {
	deliver func(Event)

	mu      sync.Mutex
	queue   []Event
	dropped int
	closed  bool
	drained chan struct{} // nil unless a goroutine is delivering; closed when it has finished
}

func (q *eventQueue) add(e Event) {
	if q.deliver == nil {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
	case len(q.queue) >= maxQueuedEvents:
		q.dropped++
	default:
		e.Dropped, q.dropped = q.dropped, 0
		q.queue = append(q.queue, e)
		if q.drained == nil {
			q.drained = make(chan struct{})
			go q.drain()
		}
	}
}

func (q *eventQueue) drain() {
	q.mu.Lock()
	for len(q.queue) > 0 {
		e := q.queue[0]
		q.queue = q.queue[1:]
		q.mu.Unlock()
		q.deliver(e)
		q.mu.Lock()
	}
	close(q.drained)
	q.queue, q.drained = nil, nil
	q.mu.Unlock()
}

// close goes on delivering queued events for closeGrace, drops the rest, and waits for the running call of OnEvent.
// That wait is bounded because OnEvent may be stuck, or may itself be the caller of Close.
func (q *eventQueue) close() {
	q.mu.Lock()
	q.closed = true
	drained := q.drained
	q.mu.Unlock()
	if drained == nil {
		return
	}
	defer time.AfterFunc(closeGrace, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.queue = nil
	}).Stop()
	select {
	case <-drained:
	case <-time.After(hedge.Timeout):
	}
}
