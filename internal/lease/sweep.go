package lease

// A request that went unanswered may be applied at any later time, and the etcd client or a proxy can resend one unseen.
// So a sweep follows each renewal and each unknown outcome, and deletes the keys on the lease that nobody has reserved.
//
// Three rules keep a sweep from deleting a live lock. First, it deletes a key only at the mod revision that it read.
// Second, it checks the reservations after its read. Third, a call adopts a record that it finds only if the record is
// newer than every revision that the Client had seen when the key was reserved. A sweep that found the key unreserved
// had read it before then, so it cannot be about to delete the adopted record.

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

// errUnsettled is a sweep's failure while etcd is answering, so the sweep is worth repeating even after Close.
var errUnsettled = errors.New("a key changed during the sweep, or a call that has reserved it has yet to adopt or delete it")

// sweeper is the state of a lease's sweeps, of which one runs at a time.
type sweeper struct {
	sweeping bool
	list     bool // the next sweep asks etcd which keys are on the lease
	// suspects are abandoned keys, which a sweep reads whether or not etcd lists them. Each maps to the lease that it may
	// have moved to, or 0.
	suspects map[string]clientv3.LeaseID
	inFlight bool // a put that its caller gave up on may still be on its way through raft
	swept    signal
	dueSince time.Time // since when a sweep has been due without a full sweep succeeding; zero if none is due
}

// suspect asks for a sweep of some keys, and returns a channel that is closed once the sweep has been tried. The caller
// holds the Manager's mutex.
func (l *lease) suspect(keys []string, movedTo clientv3.LeaseID) <-chan struct{} {
	if l.suspects == nil {
		l.suspects = map[string]clientv3.LeaseID{}
	}
	for _, key := range keys {
		l.suspects[key] = max(l.suspects[key], movedTo)
	}
	l.startSweep()
	return l.swept.next()
}

// startSweep's caller holds the Manager's mutex.
func (l *lease) startSweep() {
	l.dueSince = cmp.Or(l.dueSince, time.Now())
	if !l.sweeping {
		l.sweeping = true
		l.manager.cfg.Tasks.Go(l.keepSweeping)
	}
}

// keepSweeping goes on until there is nothing left to do. After a failure it tries again, unless the lease is running
// out, or the Client or the etcd client has been closed: etcd then deletes the keys when the lease ends.
func (l *lease) keepSweeping() {
	m := l.manager
	pauses := task.Backoff(10*time.Millisecond, min(l.renewEvery(), time.Second)) // New suspects wait out a pause too.
	m.mu.Lock()
	defer m.mu.Unlock()
	for l.list || len(l.suspects) > 0 {
		list, suspects, swept, inFlight := l.list, l.suspects, l.swept, l.inFlight && len(l.suspects) > 0
		l.inFlight = l.inFlight && !inFlight
		l.list, l.suspects, l.swept = false, nil, signal{}
		m.mu.Unlock()
		if inFlight {
			l.queueBehindWrites(slices.Collect(maps.Keys(suspects))[0])
		}
		err := l.sweep(suspects, nil) // Suspects go first, so that a listing which hangs cannot hold them up.
		swept.fire()
		whole := list && err == nil && l.sweepListed() == nil
		m.mu.Lock()

		if whole && len(l.suspects) > 0 { // New suspects came during this sweep.
			l.dueSince = time.Now()
		} else if whole {
			l.dueSince = time.Time{}
		}
		if err == nil {
			continue
		}
		if ending := l.term.Load().Over() || m.cfg.Life.Err() != nil || m.cfg.Store.Closed(); ending && !errors.Is(err, errUnsettled) {
			break
		}
		l.list = l.list || list // It is still due.
		for key, movedTo := range suspects {
			l.suspect([]string{key}, movedTo)
		}
		m.mu.Unlock()
		task.Sleep(m.cfg.Life, pauses.NextBackOff())
		m.mu.Lock()
	}
	l.sweeping = false
	l.swept.fire()
}

func (l *lease) sweepListed() error {
	state, err := l.manager.cfg.Store.Lease(l.ctx, l.id)
	if err != nil {
		return err
	}
	return l.sweep(nil, state.Keys)
}

// queueBehindWrites makes a write that changes nothing. The sweep's read could overtake the put of a call that was just
// cancelled, and so miss its record, but this write is applied after that put. If the write fails, the record just
// waits for the next sweep.
func (l *lease) queueBehindWrites(key string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(l.ctx), time.Second)
	defer cancel()
	_, _, _ = l.manager.cfg.Store.Write(ctx, time.Now(), &store.Change{If: []clientv3.Cmp{store.HasRevision(key, -1)}, Delete: []string{key}})
}

// sweep deletes those of the keys that are on the lease and are not reserved. It outlasts Close, which waits for it.
func (l *lease) sweep(suspects map[string]clientv3.LeaseID, listed []string) error {
	m, ctx := l.manager, context.WithoutCancel(l.ctx)
	reserved := func(key string) bool { return l.keys[key] != nil || l.hints[key] > 0 }
	m.mu.Lock()
	keys := slices.AppendSeq(slices.DeleteFunc(listed, reserved), maps.Keys(suspects))
	m.mu.Unlock()
	if len(keys) == 0 {
		return nil
	}
	reads, err := m.cfg.Store.ReadForSweep(ctx, keys...)
	if err != nil {
		return err
	}

	var deletes []*store.Change
	m.mu.Lock()
	for i, key := range keys {
		if read := reads[i]; read.On(l.id) && !reserved(key) || suspects[key] != 0 && read.On(suspects[key]) {
			deletes = append(deletes, Delete(read.Found))
		} else if _, suspect := suspects[key]; suspect && read.On(l.id) && l.keys[key] != nil && l.keys[key].token == 0 {
			err = errUnsettled // The call that has now reserved the key may fail too, so the key stays a suspect.
		}
	}
	m.mu.Unlock()

	errs := make([]error, len(deletes))
	var wg sync.WaitGroup
	for i, ch := range deletes {
		wg.Go(func() { // They go as one batch.
			out, _, err := m.cfg.Store.Write(ctx, time.Now(), ch)
			if errs[i] = err; err == nil && !out.Wrote && out.Found[0] != nil {
				errs[i] = errUnsettled
			}
		})
	}
	wg.Wait()
	return errors.Join(append(errs, err)...)
}

// Delete returns the change that deletes a key if it is still as it was read. However late it is applied, it cannot hit a
// later grant.
func Delete(kv *mvccpb.KeyValue) *store.Change {
	key := string(kv.Key)
	return &store.Change{
		If:     []clientv3.Cmp{store.HasRevision(key, kv.ModRevision), store.OnLease(key, clientv3.LeaseID(kv.Lease))},
		Delete: []string{key}, Else: []string{key},
	}
}
