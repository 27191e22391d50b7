package lease

// A key that no holder owns would stay for as long as its lease is renewed. This file gets rid of it.

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// closeGrace is how long a silent etcd is given for clean-up, after the Pool's life has ended.
	closeGrace = time.Second
	// A lease is swept every sweepAfter renewal periods while it is in use, and then ever less often, down to one in
	// sweepAtLeast.
	sweepAfter, sweepAtLeast = 10, 100
)

// cleanUp runs work in the background. Its context outlasts the lease's renewals by a TTL, after which the keys have gone
// anyway. It outlasts the Pool's life only while etcd answers.
func (l *lease) cleanUp(work func(context.Context)) {
	cfg := &l.pool.cfg
	cfg.Tasks.Go(func() {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		defer context.AfterFunc(l.ctx, func() {
			defer cancel()
			for stopped := time.Now(); time.Since(stopped) < cfg.TTL; {
				if !task.Sleep(ctx, closeGrace/10) || cfg.Life.Err() != nil && cfg.Hedger.Silence(stopped) >= closeGrace {
					return
				}
			}
		})()
		work(ctx)
	})
}

// pauseAfter waits before a failed clean-up is tried again, and reports whether it should be.
func (l *lease) pauseAfter(ctx context.Context, err error) bool {
	cfg, pause := &l.pool.cfg, l.pool.cfg.Hedger.Delay
	if !unavailable(err) {
		pause = max(pause, cfg.RenewEvery)
	}
	open := cfg.Life.Err() == nil // If the Pool closes during the pause, there is one more try.
	task.Sleep(cfg.Life, task.Jitter(pause))
	return open && ctx.Err() == nil
}

// awaitTime reports whether the time came while there was still a point in cleaning up.
func (l *lease) awaitTime(ctx context.Context, at time.Time) bool {
	return time.Until(at) <= 0 || task.Sleep(l.ctx, time.Until(at)) && ctx.Err() == nil
}

// deleteKeys deletes each key that is on the lease and within its bound.
func (r *Reservation) deleteKeys(ctx context.Context, bound func(key string) clientv3.Cmp) error {
	errs := make([]error, len(r.keys))
	var wg sync.WaitGroup
	for i, key := range r.keys {
		wg.Go(func() {
			ch := &store.Change{If: []clientv3.Cmp{store.OnLease(key, r.lease.id), bound(key)}, Delete: []string{key}}
			_, _, errs[i] = r.lease.pool.cfg.Store.Write(ctx, time.Now(), ch)
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

// persist goes on deleting the keys.
func (r *Reservation) persist(ctx context.Context, bound func(key string) clientv3.Cmp) {
	for {
		if err := r.deleteKeys(ctx, bound); err == nil || !r.lease.pauseAfter(ctx, err) {
			return
		}
	}
}

func (l *lease) retireNow() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.retire()
}

// noteDrop schedules a sweep: a proxy, or the etcd client, may have resent a request that seemed to be over. The caller
// holds the Pool's mutex.
func (l *lease) noteDrop() {
	l.droppedAt = time.Now()
	if soon := l.droppedAt.Add(sweepAfter * l.pool.cfg.RenewEvery); l.sweepAt.IsZero() || soon.Before(l.sweepAt) {
		l.sweepAt = soon
	}
}

// sweepIfDue follows a renewal. One that met trouble starts no sweep, but the next good one does: the trouble may have been
// a restore, which brings released records back. The caller holds the Pool's mutex.
func (l *lease) sweepIfDue() {
	now, cfg := time.Now(), &l.pool.cfg
	switch {
	case l.sweepAt.IsZero():
		return
	case l.failure != nil:
		l.sweepAt = now
		return
	case now.Before(l.sweepAt):
		return
	}
	l.sweepAt = now.Add(min(max(sweepAfter*cfg.RenewEvery, now.Sub(l.droppedAt)), sweepAtLeast*cfg.RenewEvery))
	cfg.Tasks.Go(func() {
		err := l.sweep()
		l.pool.mu.Lock()
		defer l.pool.mu.Unlock()
		if unavailable(err) {
			l.sweepAt = now
		} else if err != nil {
			l.retire()
		}
	})
}

// strays lists the keys on the lease that are not reserved.
func (l *lease) strays(ctx context.Context) ([]string, error) {
	p := l.pool
	state, err := p.cfg.Store.Lease(ctx, l.id, clientv3.WithAttachedKeys())
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.DeleteFunc(state.Keys, func(key string) bool {
		return key == l.guard || !strings.HasPrefix(key, p.cfg.Prefix) || l.reservesAny([]string{key})
	}), nil
}

// sweep treats each stray as the work of a request with an unknown outcome.
func (l *lease) sweep() error {
	p := l.pool
	strays, err := l.strays(l.ctx)
	if err != nil || len(strays) == 0 {
		return err
	}
	reads, err := p.cfg.Store.Read(l.ctx, strays...) // Most are locks that were released a moment ago.
	if err != nil {
		return err
	}
	for i, read := range reads {
		if read.Found == nil || clientv3.LeaseID(read.Found.Lease) != l.id {
			continue
		}
		var r *Reservation
		p.mu.Lock()
		// A detached record is not reserved either, but its lease has then stopped.
		if keys := strays[i : i+1]; l.ctx.Err() == nil && !l.reservesAny(keys) {
			p.withdraw(l)
			r = l.reserve(keys)
			r.epoch = l.epoch
			r.void()
			p.dispatch()
		}
		p.mu.Unlock()
		if r != nil {
			r.Drop(0, time.Time{})
		}
	}
	return nil
}
