package model

import (
	"bytes"
	"slices"
	"sync"

	"go.etcd.io/etcd/server/v3/storage/backend"
)

// memory stands in for bbolt, beneath etcd's store and lessor. Writes show at once, as the store's own revisions keep
// readers from half a transaction.
type memory struct {
	backend.Backend // nil: snapshots, hashes and defragmentation are not modelled
	tx              memoryTx
}

func (m *memory) ReadTx() backend.ReadTx           { return &m.tx }
func (m *memory) ConcurrentReadTx() backend.ReadTx { return &m.tx }
func (m *memory) BatchTx() backend.BatchTx         { return &m.tx }
func (m *memory) ForceCommit()                     {}
func (m *memory) Size() int64                      { return 0 }
func (m *memory) SizeInUse() int64                 { return 0 }

type memoryTx struct {
	sync.Mutex // of the one writer

	mu      sync.RWMutex
	buckets map[backend.BucketID][]pair // sorted by key
}

type pair struct{ key, value []byte }

func newMemory() *memory { return &memory{tx: memoryTx{buckets: map[backend.BucketID][]pair{}}} }

func (t *memoryTx) LockInsideApply()                  { t.Lock() }
func (t *memoryTx) LockOutsideApply()                 { t.Lock() }
func (t *memoryTx) RLock()                            {}
func (t *memoryTx) RUnlock()                          {}
func (t *memoryTx) Commit()                           {}
func (t *memoryTx) CommitAndStop()                    {}
func (t *memoryTx) UnsafeCreateBucket(backend.Bucket) {}

func (t *memoryTx) UnsafeDeleteBucket(b backend.Bucket) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.buckets, b.ID())
}

func (t *memoryTx) find(b backend.Bucket, key []byte) (pairs []pair, i int, found bool) {
	pairs = t.buckets[b.ID()]
	i, found = slices.BinarySearchFunc(pairs, key, func(p pair, key []byte) int { return bytes.Compare(p.key, key) })
	return pairs, i, found
}

func (t *memoryTx) UnsafeSeqPut(b backend.Bucket, key, value []byte) { t.UnsafePut(b, key, value) }

func (t *memoryTx) UnsafePut(b backend.Bucket, key, value []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if pairs, i, found := t.find(b, key); found {
		pairs[i].value = value
	} else {
		t.buckets[b.ID()] = slices.Insert(pairs, i, pair{key, value})
	}
}

func (t *memoryTx) UnsafeDelete(b backend.Bucket, key []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if pairs, i, found := t.find(b, key); found {
		t.buckets[b.ID()] = slices.Delete(pairs, i, i+1)
	}
}

func (t *memoryTx) UnsafeRange(b backend.Bucket, key, end []byte, limit int64) (keys, values [][]byte) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	pairs, i, found := t.find(b, key)
	if len(end) == 0 && found {
		return [][]byte{key}, [][]byte{pairs[i].value}
	}
	for _, p := range pairs[i:] {
		if bytes.Compare(p.key, end) >= 0 || limit > 0 && int64(len(keys)) == limit {
			break
		}
		keys, values = append(keys, p.key), append(values, p.value)
	}
	return keys, values
}

func (t *memoryTx) UnsafeForEach(b backend.Bucket, visit func(key, value []byte) error) error {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for _, p := range t.buckets[b.ID()] {
		if err := visit(p.key, p.value); err != nil {
			return err
		}
	}
	return nil
}
