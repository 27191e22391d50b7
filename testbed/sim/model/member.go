package model

import (
	"context"
	"time"

	"github.com/coreos/go-semver/semver"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/version"
	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/pkg/v3/wait"
	etcderrors "go.etcd.io/etcd/server/v3/etcdserver/errors"
	"go.etcd.io/etcd/server/v3/etcdserver/txn"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.uber.org/zap"
)

// ClusterID is in the header of every answer, but for those of a stray cluster.
const ClusterID = 0xc1

const minLeaseTTL = 2

var silent = zap.NewNop()

// A member is one replica of the state machine.
type member struct {
	c       *Cluster
	index   int
	store   *recordingStore
	lessor  lease.Lessor
	wake    chan struct{} // tells applyLoop of new entries
	applied wait.WaitTime // triggered with the number of entries

	state       State
	known       int     // entries that it knows to be committed
	term        uint64  // of the last entry that it applied
	leader      *member // as it believes; nil for none
	leaderTerm  uint64
	heard       time.Time // from that leader, or as the leader from a quorum
	timeout     time.Duration
	staleExpiry bool            // it will act on what expired by its clock while it was frozen
	led         context.Context // ends when it has had no leader for too long
	endLed      context.CancelFunc
}

type clusterVersion struct{}

func (clusterVersion) Version() *semver.Version { return &version.V3_6 }

func newMember(c *Cluster, index int) *member {
	m := &member{c: c, index: index, wake: make(chan struct{}, 1), applied: wait.NewTimeList()}
	m.led, m.endLed = context.WithCancel(c.life)
	disk := newMemory()
	m.lessor = lease.NewLessor(silent, disk, clusterVersion{}, lease.LessorConfig{MinLeaseTTL: minLeaseTTL})
	m.store = &recordingStore{WatchableKV: mvcc.New(silent, disk, m.lessor, mvcc.StoreConfig{})}
	m.lessor.SetRangeDeleter(func() lease.TxnDelete { return m.store.Write(traceutil.TODO()) })
	return m
}

// A recordingStore keeps the changes of its latest write.
type recordingStore struct {
	mvcc.WatchableKV
	changes []mvccpb.KeyValue
}

type recordedWrite struct {
	mvcc.TxnWrite
	store *recordingStore
}

func (s *recordingStore) Write(trace *traceutil.Trace) mvcc.TxnWrite {
	return recordedWrite{s.WatchableKV.Write(trace), s}
}

func (w recordedWrite) End() {
	w.store.changes = w.Changes()
	w.TxnWrite.End()
}

func (m *member) header() *pb.ResponseHeader { return m.fill(&pb.ResponseHeader{}) }

func (m *member) fill(h *pb.ResponseHeader) *pb.ResponseHeader {
	h.ClusterId, h.MemberId = ClusterID, uint64(m.index+1)
	if m.c.cfg.Stray {
		h.ClusterId++
	}
	h.RaftTerm = locked(m.c, func() uint64 { return m.term })
	if h.Revision == 0 {
		h.Revision = m.store.Rev()
	}
	return h
}

// learn tells the member of all that is committed. The caller holds the mutex.
func (m *member) learn() {
	if m.known < len(m.c.log) {
		m.known = len(m.c.log)
		select {
		case m.wake <- struct{}{}:
		default:
		}
	}
}

// catchUp waits until the member has applied so many entries.
func (m *member) catchUp(ctx context.Context, entries int) bool {
	select {
	case <-m.applied.Wait(uint64(entries)):
		return true
	case <-ctx.Done():
		return false
	}
}

func (m *member) applyLoop() {
	c := m.c
	for i := 0; ; i++ {
		for i == locked(c, func() int { return m.known }) {
			select {
			case <-m.wake:
			case <-c.life.Done():
				return
			}
		}
		e := locked(c, func() *entry { return c.log[i] })
		if !sleep(c.life, time.Until(e.due[m.index])) || !c.await(c.life, m.running) {
			return
		}
		m.store.changes = nil
		res := m.execute(e)
		ended := m.settle(i, e, res)
		// The end of a lease forces a commit of the backend, which syncs twice, and all that follows waits for it.
		if ended && !sleep(c.life, locked(c, func() time.Duration { return 2*c.disk + c.hop() })) {
			return
		}
		m.applied.Trigger(uint64(i + 1))
		if e.origin == m {
			e.done <- res
		}
	}
}

// settle does what follows an entry's execution, and reports whether the entry ended a lease.
func (m *member) settle(i int, e *entry, res result) (ended bool) {
	c := m.c
	c.mu.Lock()
	defer c.mu.Unlock()
	m.term = e.term
	if e.request == nil && m.leader == m && m.leaderTerm == e.term {
		m.lessor.Promote(electionTimeout)
	}
	change := Change{Committed: e.committed, Revision: m.store.Rev()}
	if revoke, ok := e.request.(*pb.LeaseRevokeRequest); ok && res.err == nil {
		change.EndedLease, ended = revoke.ID, true
	}
	if i < c.reported {
		return ended
	}
	c.reported++
	if ended {
		c.counts[LeaseEnded]++
	}
	for _, kv := range m.store.changes {
		event := mvccpb.Event{Kv: &kv}
		if kv.CreateRevision == 0 {
			event.Type, kv.ModRevision = mvccpb.DELETE, change.Revision
		}
		change.Events = append(change.Events, event)
	}
	switch {
	case e.request == nil && c.cfg.OnElection != nil:
		c.cfg.OnElection(e.term, change.Revision)
	case (ended || change.Events != nil) && c.cfg.OnChange != nil:
		c.cfg.OnChange(change)
	}
	return ended
}

func (m *member) execute(e *entry) (res result) {
	if e.space == refused {
		return result{err: etcderrors.ErrNoSpace}
	}
	ctx := context.Background()
	switch r := e.request.(type) {
	case *pb.PutRequest:
		res.response, _, res.err = txn.Put(ctx, silent, m.lessor, m.store, r)
	case *pb.DeleteRangeRequest:
		res.response, _, res.err = txn.DeleteRange(ctx, silent, m.store, r)
	case *pb.TxnRequest:
		res.response, _, res.err = txn.Txn(ctx, silent, r, true, m.store, m.lessor)
	case *pb.CompactionRequest:
		_, res.err = m.store.Compact(traceutil.TODO(), r.Revision)
		res.response = &pb.CompactionResponse{Header: m.header()}
	case *pb.LeaseGrantRequest:
		l, err := m.lessor.Grant(lease.LeaseID(r.ID), r.TTL)
		if res.err = err; err == nil {
			res.response = &pb.LeaseGrantResponse{Header: m.header(), ID: r.ID, TTL: l.TTL()}
		}
	case *pb.LeaseRevokeRequest:
		res.err = m.lessor.Revoke(lease.LeaseID(r.ID))
		res.response = &pb.LeaseRevokeResponse{Header: m.header()}
	}
	if e.space == crossed && res.err == nil {
		res.err = etcderrors.ErrNoSpace
	}
	return res
}

// expireLoop proposes the end of each lease that the lessor finds expired, as only a leader's does.
func (m *member) expireLoop() {
	c := m.c
	for {
		select {
		case <-c.life.Done():
			return
		case expired := <-m.lessor.ExpiredLeasesC():
			var stale bool
			if !c.await(c.life, func() bool { stale = m.staleExpiry; return m.running() }) {
				return
			}
			if stale && !c.await(c.life, m.inTouch) {
				return
			}
			c.mu.Lock()
			if leads := m == c.leader && c.serving(); leads || stale {
				for _, l := range expired {
					c.commit(&entry{request: &pb.LeaseRevokeRequest{ID: int64(l.ID)}})
					if !leads {
						c.counts[StaleExpiry]++
					}
				}
			}
			m.staleExpiry = false
			c.mu.Unlock()
		}
	}
}
