// Package lease owns a Client's leases: it makes them, renews them, reserves keys on them, and sweeps away the records on
// them that nobody owns.
//
// Each lease that ends costs etcd a disk commit, during which it serves nobody. So locks with the same TTL share a lease, up
// to maxKeys keys. The lease is renewed while it is idle and is never revoked. It ends by lapsing, once its renewals stop.
package lease

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// maxKeys is how many keys share a lease. With auth, etcd checks every key on a lease at each put, and serves nobody
	// meanwhile. A full batch of puts on full leases makes about 32,000 such checks, which take it 25 to 80 ms.
	maxKeys = 250
	// MaxTTLs is how many different TTLs may be in use at once.
	MaxTTLs = 64
	// The first lease with the configured TTL is renewed for mainIdle after its last key has gone, and others for otherIdle.
	mainIdle, otherIdle = 10 * time.Minute, 30 * time.Second
)

var (
	// ErrAgain means that a request came to nothing, for a reason that is likely to have passed. Read, and ask again.
	ErrAgain = fmt.Errorf("%w: the request had to be made again too often", hedge.ErrUnavailable)
	// ErrTooManyTTLs refuses a TTL beyond MaxTTLs.
	ErrTooManyTTLs = errors.New("too many TTLs are in use")
)

// Store is the part of [store.Store] that a Manager uses.
type Store interface {
	GrantLease(ctx context.Context, ttl time.Duration) (store.Granted, error)
	Lease(ctx context.Context, id clientv3.LeaseID) (store.LeaseState, error)
	KeepAlive(ctx context.Context, id clientv3.LeaseID) (store.LeaseState, error)
	Renew(ctx context.Context, r store.Renewal) (store.Renewed, error)
	ReadForSweep(ctx context.Context, keys ...string) ([]store.Read, error)
	Write(ctx context.Context, began time.Time, ch *store.Change) (out store.Outcome, unknown bool, err error)
	Closed() bool
	HangUp()
}

// Config sets up a Manager.
type Config struct {
	TTL        time.Duration
	RenewEvery time.Duration
	Store      Store
	Hedger     *hedge.Hedger
	Life       context.Context // its end stops the renewals
	Tasks      *task.Group
}

// A Manager owns the leases of one Client.
type Manager struct {
	cfg Config

	mu       sync.Mutex // guards the leases and their reservations too; no Holder is called, and no request made, under it
	leases   []*lease   // those that are being made or renewed, oldest first
	lapsing  []*lapsing
	detached []*Detached
}

// NewManager does no I/O.
func NewManager(cfg Config) *Manager { return &Manager{cfg: cfg} }

// Close stops the leases' timers, once the Manager's life has ended. Reservations can still be dropped.
func (m *Manager) Close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range m.leases {
		l.halt()
	}
	m.leases = nil
}

// Len counts the leases that are being renewed.
func (m *Manager) Len() (n int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range m.leases {
		if l.id != 0 {
			n++
		}
	}
	return n
}

// Has reports whether there is a lease with this TTL, or soon will be.
func (m *Manager) Has(ttl time.Duration) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.ContainsFunc(m.leases, func(l *lease) bool { return l.ttl == ttl && !l.retired })
}

// place returns the oldest lease with this TTL and room for n keys, so that younger leases fall idle and end. If there
// is no such lease, place starts to make one. The caller holds m.mu.
func (m *Manager) place(ttl time.Duration, n int) (*lease, error) {
	for _, l := range m.leases {
		if l.ttl == ttl && !l.retired && l.size()+n <= maxKeys {
			return l, nil
		}
	}
	if m.cfg.Life.Err() != nil {
		return nil, hedge.ErrClosed
	}
	inUse := map[time.Duration]bool{ttl: true}
	for _, l := range m.leases {
		if l.size() > 0 {
			inUse[l.ttl] = true
		}
	}
	if len(inUse) > MaxTTLs {
		return nil, ErrTooManyTTLs
	}
	if i := slices.IndexFunc(m.leases, func(l *lease) bool { return l.size() == 0 && !l.isMain() }); i >= 0 && len(m.leases) >= MaxTTLs {
		m.leases[i].stop(ErrAgain)
	}
	l := &lease{
		manager: m, ttl: ttl, keys: map[string]*Reservation{}, hints: map[string]int{},
		made: make(chan struct{}), due: make(chan struct{}, 1),
	}
	l.ctx, l.cancel = context.WithCancel(m.cfg.Life)
	m.leases = append(m.leases, l)
	m.cfg.Tasks.Go(l.run)
	return l, nil
}

// find returns the reservation of the first of these records that has one. The caller holds m.mu.
func (m *Manager) find(records ...string) *Reservation {
	for _, l := range m.leases {
		for _, key := range records {
			if r := l.keys[key]; r != nil {
				return r
			}
		}
	}
	return nil
}

// await waits for done, and gives up when ctx ends or etcd has been silent for too long since began.
func (m *Manager) await(ctx context.Context, began time.Time, done <-chan struct{}) error {
	for !task.Await(ctx, done, hedge.Timeout-m.cfg.Hedger.Silence(began)) {
		if ctx.Err() != nil || m.cfg.Hedger.Silence(began) >= hedge.Timeout {
			return hedge.ErrNoAnswer
		}
	}
	return nil
}

// A signal wakes the goroutines that wait for an event. It allocates nothing while nobody waits. The Manager's mutex guards it.
type signal struct{ c chan struct{} }

func (s *signal) next() <-chan struct{} {
	if s.c == nil {
		s.c = make(chan struct{})
	}
	return s.c
}

func (s *signal) fire() {
	if s.c != nil {
		close(s.c)
		s.c = nil
	}
}
