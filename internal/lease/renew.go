package lease

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

var (
	// ErrGone is a loss: etcd no longer has the lease.
	ErrGone = errors.New("its lease has ended")
	// ErrRemoved is the loss of one reservation, on a lease that may live on.
	ErrRemoved = errors.New("its record was removed or replaced")
	// ErrOldLeader is a renewal that does not count.
	ErrOldLeader = fmt.Errorf("%w: a former leader answered the keepalive", hedge.ErrUnavailable)
)

// Judge says whether a renewal counts, given a keepalive and the raft term of a linearizable read.
//
// A keepalive alone proves no quorum: a deposed leader still answers, and extends nothing. If the read saw no newer
// term, then either the keepalive reached the real leader, or a later leader gives the lease a whole TTL on taking
// over. Both come after the earlier of the two sends, so that is where the lease's time is counted from.
func Judge(keepalive store.Keepalive, readTerm uint64) error {
	switch {
	case readTerm > keepalive.Term:
		return ErrOldLeader
	case keepalive.TTL <= 0:
		return ErrGone
	default:
		return nil
	}
}

// renew makes one renewal, and shows the reads of these keys to check.
func (p *Pool) renew(ctx context.Context, id clientv3.LeaseID, keys []string, check func([]store.Read)) (Term, error) {
	var readTerm uint64
	sent := time.Now()
	keepalive, err := p.cfg.Store.Renew(ctx, id, keys, func(reads []store.Read) {
		for _, read := range reads {
			readTerm = max(readTerm, read.Term)
		}
		check(reads)
	})
	if err != nil {
		return Term{}, err
	}
	return Term{From: sent, TTL: keepalive.TTL}, Judge(keepalive, readTerm)
}

// untilRenewal rounds the time of the next renewal down to a tenth of RenewEvery, so that renewals which are due at
// about the same time are batched. The caller holds the Pool's mutex.
func (l *lease) untilRenewal() time.Duration {
	p := l.pool
	due := (l.term.Load().From.Sub(p.born) + p.cfg.RenewEvery).Truncate(p.cfg.RenewEvery / 10)
	return due - time.Since(p.born)
}

// expire is the expiry timer's, and ends the lease whatever its renewals are stuck in.
func (l *lease) expire() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	_ = l.check()
}

// startRenewal is the renewal timer's.
func (l *lease) startRenewal() { l.pool.cfg.Tasks.Go(l.renew) }

// renew tries until a renewal counts or the lease ends.
func (l *lease) renew() {
	cfg := &l.pool.cfg
	for pauses := task.Backoff(10*time.Millisecond, cfg.Hedger.Delay); l.ctx.Err() == nil; {
		began := time.Now()
		switch term, err := l.renewOnce(); {
		case err == nil:
			l.extend(term)
			return
		case errors.Is(err, ErrGone):
			l.gone()
		case unavailable(err):
			l.renewalFailed(began, err)
			task.Sleep(l.ctx, pauses.NextBackOff())
		default: // Such as a changed password, where each try costs a login: all the leases try together, and seldom.
			l.renewalFailed(began, err)
			step := cfg.RenewEvery / 3
			task.Sleep(l.ctx, step-time.Since(l.pool.born)%step)
		}
	}
}

// renewOnce also reads the records that are held, and so finds a removal that a watch has missed.
func (l *lease) renewOnce() (Term, error) {
	p := l.pool
	p.mu.Lock()
	err := l.check()
	records := l.audit()
	p.mu.Unlock()
	if err != nil {
		return Term{}, ErrEnded
	}
	keys := records.keys
	if len(keys) == 0 {
		keys = append(keys, l.guard)
	}

	// Silence is reported while there is still time to act on it, but the requests go on: the link may just be slow.
	began := time.Now()
	defer time.AfterFunc(p.cfg.TTL/3, func() { l.renewalFailed(began, hedge.ErrNoAnswer) }).Stop()
	return p.renew(l.ctx, l.id, keys, records.check)
}

func (l *lease) extend(term Term) {
	p := l.pool
	p.mu.Lock()
	if _ = l.check(); l.ctx.Err() != nil { // A late answer revives nothing.
		p.mu.Unlock()
		return
	}
	l.term.Store(&term)
	l.extendedAt = time.Now()
	l.expiry.Reset(time.Until(term.ValidUntil()))
	l.renewal.Reset(l.untilRenewal())
	if l.renewed != nil {
		close(l.renewed)
		l.renewed = nil
	}
	l.sweepIfDue()
	l.setFailure(nil)
	p.grow()
	holders := l.holders()
	p.mu.Unlock()
	for _, h := range holders {
		h.Renewed(nil)
	}
}

// renewalFailed reports a renewal that began at a time, unless one has succeeded since.
func (l *lease) renewalFailed(began time.Time, err error) {
	p := l.pool
	err = p.cfg.Store.Explain(err)
	var holders []Holder
	p.mu.Lock()
	if l.ctx.Err() == nil && !l.extendedAt.After(began) {
		l.setFailure(err)
		p.dispatch()
		holders = l.holders()
	}
	p.mu.Unlock()
	for _, h := range holders {
		h.Renewed(err)
	}
}

func (l *lease) gone() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.lose(ErrGone)
}
