package lease

// A watch can be silent, so every record that is held is also read once in each renewal period.

import (
	"github.com/etcdlock/etcdlock/internal/batch"
	"github.com/etcdlock/etcdlock/internal/store"
)

// auditStep is how many records are read at a time outside a renewal.
const auditStep = 4 * batch.MaxSize

// An audit is some records, each with the Reservation that holds it.
type audit struct {
	keys   []string
	owners []*Reservation
}

func (a audit) cut(n int) (head, rest audit) {
	n = min(n, len(a.keys))
	return audit{a.keys[:n], a.owners[:n]}, audit{a.keys[n:], a.owners[n:]}
}

// check tells the holders whose records have gone.
func (a audit) check(reads []store.Read) {
	for i, r := range a.owners {
		if !r.Owns(reads[i].Found, r.token) {
			r.holder.Lost(ErrRemoved)
		}
	}
}

// audit returns the records that a renewal should read: as many as fit in one request. Any others are read in the
// background, at the pace that etcd answers, since a lease with thousands would otherwise be lost to one slow round of
// reads. The caller holds the Pool's mutex.
func (l *lease) audit() audit {
	all := audit{make([]string, 0, len(l.held)), make([]*Reservation, 0, len(l.held))}
	for r := range l.held {
		for _, key := range r.records {
			all.keys, all.owners = append(all.keys, key), append(all.owners, r)
		}
	}
	head, rest := all.cut(batch.MaxSize)
	if len(rest.keys) > 0 && !l.auditing {
		l.auditing = true
		l.pool.cfg.Tasks.Go(func() { l.readAll(rest) })
	}
	return head
}

func (l *lease) readAll(rest audit) {
	for len(rest.keys) > 0 {
		var next audit
		next, rest = rest.cut(auditStep)
		reads, err := l.pool.cfg.Store.Read(l.ctx, next.keys...)
		if err != nil { // The next renewal starts again.
			break
		}
		next.check(reads)
	}
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.auditing = false
}
