// Package store is every request that the library makes to etcd, but for watches. Each is hedged, batched where etcd
// allows it, and counts only if the right cluster answered.
package store

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock/internal/batch"
	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/task"
)

// Config sets up a Store.
type Config struct {
	Etcd       *clientv3.Client // borrowed: the Store only makes requests on it, and reads its state
	ClusterID  uint64           // 0 to learn it
	HedgeDelay time.Duration
	ProbeKey   string          // a key that may be read
	Life       context.Context // ends the keepalive streams
	Tasks      *task.Group
}

// A Store is one Client's way to etcd.
type Store struct {
	Hedger  *hedge.Hedger
	Cluster *Cluster

	etcd *clientv3.Client
	// The leader answers keepalives and look-ups of leases from memory, even while it serves nothing else. So they have a
	// Hedger of their own, and are no evidence that a write has been overtaken.
	leaseHedger *hedge.Hedger
	// Deletes are apart from puts because etcd, when out of space, refuses any request with a put in it. The reads of
	// renewals are apart from the others so that no crowd of waiters can delay them.
	puts, deletes       *batch.Batcher[*Change, Outcome]
	reads, renewalReads *batch.Batcher[string, Read]
	keepalives          *batch.Batcher[clientv3.LeaseID, Keepalive]

	mu       sync.Mutex
	lastSaid string
	askedAt  time.Time
}

// New does no I/O.
func New(cfg Config) *Store {
	s := &Store{etcd: cfg.Etcd, Cluster: NewCluster(cfg.ClusterID, func() int { return len(cfg.Etcd.Endpoints()) })}
	h := &hedge.Hedger{
		Delay: cfg.HedgeDelay, Tasks: cfg.Tasks,
		Probe: func(ctx context.Context) error { _, err := s.sendReads(ctx, []string{cfg.ProbeKey}); return err },
		// A closed etcd client's calls retry for seconds before they fail, and its Ctx also ends with the context that it
		// was made with, while it goes on working. Only the connection can tell.
		Closed: func() bool { return s.state() == connectivity.Shutdown },
	}
	s.Hedger, s.leaseHedger = h, &hedge.Hedger{Delay: h.Delay, Tasks: h.Tasks, Probe: h.Probe, Closed: h.Closed}
	writes := func(missed func(Outcome) bool) *batch.Batcher[*Change, Outcome] {
		return &batch.Batcher[*Change, Outcome]{
			Hedger: h, Send: s.sendChanges, Slots: 4, Worth: 16, HoldBack: true, Size: (*Change).size, Missed: missed,
		}
	}
	s.puts, s.deletes = writes(nil), writes(func(out Outcome) bool { return !out.Wrote })
	// Ten slots let the 1,024 names of one call be read in one round trip.
	s.reads = &batch.Batcher[string, Read]{Hedger: h, Send: s.sendReads, Slots: 10, Worth: 1}
	s.renewalReads = &batch.Batcher[string, Read]{Hedger: h, Send: s.sendReads, Slots: 4, Worth: 16}
	streams := &streamPool{store: s, life: cfg.Life, idle: make(chan *stream, maxStreams), opening: make(chan struct{}, 1)}
	s.keepalives = &batch.Batcher[clientv3.LeaseID, Keepalive]{Hedger: s.leaseHedger, Send: streams.send, Slots: 4, Worth: 16}
	return s
}

func (s *Store) state() connectivity.State {
	if conn := s.etcd.ActiveConnection(); conn != nil {
		return conn.GetState()
	}
	return connectivity.Idle
}

// Explain adds to an outage's error why there is no connection, if there is none, such as a certificate that was
// refused. Calls wait for a connection, and the etcd client drops that reason when they give up.
func (s *Store) Explain(err error) error {
	if !errors.Is(err, hedge.ErrUnavailable) || s.state() != connectivity.TransientFailure {
		return err
	}
	s.mu.Lock()
	said, ask := s.lastSaid, time.Since(s.askedAt) > time.Second
	s.mu.Unlock()
	if ask { // A call that does not wait for a connection fails at once, with the reason.
		ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
		defer cancel()
		_, why := pb.NewMaintenanceClient(s.etcd.ActiveConnection()).Status(ctx, &pb.StatusRequest{}, grpc.WaitForReady(false))
		if status.Code(why) != codes.Unavailable {
			return err
		}
		said = status.Convert(why).Message()
		s.mu.Lock()
		s.lastSaid, s.askedAt = said, time.Now()
		s.mu.Unlock()
	}
	return fmt.Errorf("%w; the connection last said: %s", err, said)
}
