package etcdlock

// A record that must outlast this process moves off the Client's lease, to a lease that the Client does not renew. Only
// a put changes a key's lease, so the record gets a new token.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/lease"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

var (
	errLeaseUnfit     = fmt.Errorf("%w: the lease that the lock was to move to has ended, or is in use", ErrUnavailable)
	errMoveUnanswered = fmt.Errorf("%w: etcd did not confirm its move to a lease of its own", ErrLost)
)

// move puts the lock's keys on another lease, if they are still this grant's, and returns the new token. If unknown is
// true, the keys may have moved, or may still move, even if there is an error.
func (l *Lock) move(ctx context.Context, to clientv3.LeaseID, also ...clientv3.Cmp) (token int64, unknown bool, err error) {
	out, unknown, err := l.client.store.Write(ctx, time.Now(),
		&store.Change{If: append(l.stillOurs(), also...), Put: l.entries, Lease: to, Else: l.records})
	switch old := l.token.Load(); {
	case errors.Is(err, rpctypes.ErrLeaseNotFound):
		return 0, unknown, errLeaseUnfit
	case err != nil || out.Wrote:
		return out.Revision, unknown, err
	case out.Found[0] != nil && out.Found[0].CreateRevision == old && clientv3.LeaseID(out.Found[0].Lease) == to:
		return out.Found[0].ModRevision, unknown, nil // Another attempt moved it.
	case slices.ContainsFunc(out.Found, func(kv *mvccpb.KeyValue) bool { return !l.reservation.Has(kv, old) }):
		return 0, unknown, errNoSuchGrant
	default:
		return 0, unknown, errLeaseUnfit
	}
}

// Detach turns the lock into a grant that any process can renew and release. The grant gets a new token, a whole TTL
// and a lease of its own, and the old token stops working. The lock's context ends, and the Client stops renewing it.
// Call [Lock.Grant] after Detach to get the new grant. The caller must renew that grant with [Client.Renew] before
// validUntil, and release it with [Client.Release].
//
// If Detach fails, the lock is either still held or has ended, and [Lock.Err] says which. Detach gives up after about
// 5 s of silence from etcd. During the minimum hold of [WithMinHold] it fails with [ErrInvalid], because another
// process would not know of that hold.
func (l *Lock) Detach() (validUntil time.Time, err error) {
	l.release.running <- struct{}{}
	defer func() { <-l.release.running }()
	if err := l.Err(); err != nil {
		return time.Time{}, err
	}
	if l.inMinHold() {
		return time.Time{}, invalid("a lock cannot be detached within its minimum hold; want one without WithMinHold")
	}
	err = l.client.call(context.WithoutCancel(l.ctx), "detach", l.names[0], func(ctx context.Context) error {
		err := l.detach(ctx)
		if errors.Is(err, errLeaseUnfit) {
			err = l.detach(ctx)
		}
		return err
	})
	switch ended := l.Err(); {
	case err == nil:
		return l.ValidUntil(), nil
	case ended != nil:
		return time.Time{}, ended
	default:
		return time.Time{}, err
	}
}

func (l *Lock) detach(ctx context.Context) error {
	c := l.client
	to, err := c.leases.ForDetach(ctx, l.ttl)
	if err != nil {
		return err
	}
	if to.Term.Over() {
		return errLeaseUnfit
	}
	l.mu.Lock()
	if err = l.errLocked(); err == nil {
		l.movingTo = &to.Term
	}
	l.mu.Unlock()
	if err != nil {
		return err
	}

	ctx, cancel := context.WithDeadline(ctx, to.Term.ValidUntil())
	defer cancel()
	l.reservation.SetBusy(true)
	token, unknown, err := l.move(ctx, to.ID, to.If...)
	swept, err := l.endMove(to, token, unknown, err)
	if swept != nil {
		task.Await(context.Background(), swept, clearWait)
	}
	return err
}

// endMove acts on the outcome of Detach's move. If that leaves a record to be swept away, it returns the sweep's channel.
func (l *Lock) endMove(to *lease.Detached, token int64, unknown bool, err error) (swept <-chan struct{}, _ error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch ended := l.errLocked(); {
	case err != nil && !unknown && !errors.Is(err, ErrLost):
		l.movingTo = nil
		l.reservation.SetBusy(false)
		return nil, err
	case err == nil && ended == nil:
		l.token.Store(token)
		l.endLocked(ErrDetached)
		l.validUntil, l.release.done = to.Term.ValidUntil(), true
		l.reservation.Drop()
		l.client.leases.Reuse(to, l.keys)
		return nil, nil
	case ended == nil && errors.Is(err, ErrLost):
		l.endLocked(err)
	case ended == nil:
		l.endLocked(errMoveUnanswered)
	case errors.Is(ended, ErrClosed): // A Release may come much later, when the sweep has long since freed the name.
		l.release.done, l.release.result = true, &endedError{names: l.names, cause: errMoveUnanswered}
	case errors.Is(ended, ErrReleased): // A Release is waiting, and must not mistake the move for a loss.
		l.release.duringDetach = true
	}
	return l.reservation.Abandon(to.ID), context.Cause(l.ctx)
}

func (l *Lock) inMinHold() bool { return time.Now().Before(l.takenUntil) }

// moveToLapsingLease keeps the name taken until the minimum hold has passed, whatever becomes of this process. If the
// Client is still open when the hold ends, it deletes the keys then, without waiting for the lease to expire.
func (l *Lock) moveToLapsingLease(ctx context.Context) (unknown bool, _ error) {
	c := l.client
	id, forget, err := c.leases.Lapsing(ctx, l.takenUntil)
	if err != nil {
		return false, err
	}
	token, unknown, err := l.move(ctx, id)
	switch {
	case errors.Is(err, errLeaseUnfit):
		forget()
	case err == nil:
		c.tasks.Go(func() {
			if task.Sleep(c.life, time.Until(l.takenUntil)) {
				_, _, _ = c.store.Write(c.life, time.Now(), &store.Change{If: l.recordsAt(token), Delete: l.keys})
			}
		})
	}
	return unknown, err
}

// outlastMinHold keeps the records owned, on the Client's lease, until they have moved or the minimum hold has passed.
// It is given the reason that they have not moved yet. The records of a lock that was lost stay where they are.
func (l *Lock) outlastMinHold(err error) {
	c := l.client
	pauses := task.Backoff(c.store.Hedger.Delay, l.ttl)
	ctx, cancel := context.WithDeadline(c.life, l.takenUntil)
	defer cancel()
	for !errors.Is(err, ErrLost) && task.Sleep(ctx, pauses.NextBackOff()) {
		if _, err = l.moveToLapsingLease(ctx); err == nil {
			l.reservation.Drop()
			return
		}
	}
	if task.Sleep(c.life, time.Until(l.takenUntil)) {
		l.reservation.Abandon(0)
	}
}
