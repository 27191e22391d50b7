package store

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
)

const pageSize = 1000

// A Read is a linearizable read of one key.
type Read struct {
	Found    *mvccpb.KeyValue // nil if the key is absent
	Revision int64
	Term     uint64
}

// On reports whether the key was found on this lease.
func (r Read) On(id clientv3.LeaseID) bool {
	return r.Found != nil && clientv3.LeaseID(r.Found.Lease) == id
}

// Read reads one or more keys. They need not be read at one revision.
func (s *Store) Read(ctx context.Context, keys ...string) ([]Read, error) {
	if err := s.await(ctx, looked); err != nil {
		return nil, err
	}
	return s.reads.DoAll(ctx, keys...)
}

// Revision reads etcd's revision.
func (s *Store) Revision(ctx context.Context) (int64, error) {
	read, _, err := s.reads.Do(ctx, time.Now(), s.cfg.ProbeKey)
	return read.Revision, err
}

// ReadForSweep is Read on the connection for releases and sweeps, in batches that waiters' reads cannot delay.
func (s *Store) ReadForSweep(ctx context.Context, keys ...string) ([]Read, error) {
	c := s.clearing()
	defer c.letGo()
	return c.reads.DoAll(ctx, keys...)
}

// sendReads uses a flat transaction, which costs etcd no raft entry.
func (s *Store) sendReads(ctx context.Context, c *conn, keys []string) ([]Read, error) {
	resp, err := s.commit(ctx, c, clientv3.OpTxn(nil, gets(keys), nil))
	if err != nil {
		return nil, err
	}
	reads := make([]Read, len(keys))
	for i, op := range resp.Responses {
		reads[i] = Read{Found: found(op), Revision: resp.Header.Revision, Term: resp.Header.RaftTerm}
	}
	return reads, nil
}

// Page reads the first keys of a range, as many as the etcd client will take, and says whether there are more.
func (s *Store) Page(ctx context.Context, from, end string) (kvs []*mvccpb.KeyValue, more bool, err error) {
	if err := s.await(ctx, looked); err != nil {
		return nil, false, err
	}
	for limit := int64(pageSize); ; limit /= 10 {
		page, err := hedge.Do(ctx, s.Hedger, time.Now(), func(ctx context.Context) (*clientv3.GetResponse, error) {
			resp, err := s.etcd.Get(ctx, from, clientv3.WithRange(end), clientv3.WithLimit(limit))
			if err != nil {
				return nil, err
			}
			return resp, s.Cluster.Check(resp.Header)
		})
		if err == nil {
			return page.Kvs, page.More, nil
		}
		if limit == 1 || !hedge.TooLarge(err) {
			return nil, false, err
		}
	}
}
