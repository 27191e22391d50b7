package etcdlock

// A lock that is released within its minimum hold must stay taken whatever becomes of this process. So its keys move to a
// lease that nobody renews, and that ends soon after the hold.

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

// moveToLapsingLease moves the keys, and deletes them on time if the Client is still there.
func (l *Lock) moveToLapsingLease(ctx context.Context) error {
	c := l.client
	id, err := c.leases.Lapsing(ctx, l.takenUntil)
	if err != nil {
		return err
	}
	move := &store.Change{If: l.stillOurs(), Put: l.entries, Lease: id, Else: l.records}
	out, unknown := store.Outcome{Skipped: true}, false
	for out.Skipped {
		var unanswered bool
		if out, unanswered, err = c.store.Write(ctx, time.Now(), move); errors.Is(err, rpctypes.ErrLeaseNotFound) {
			c.leases.Lapsed(id)
			return fmt.Errorf("%w: the lease for the minimum hold ended early", ErrUnavailable)
		} else if err != nil {
			return err
		}
		unknown = unknown || unanswered
	}
	revision := out.Revision
	if !out.Wrote {
		moved := out.Found[0]
		if !unknown || moved == nil || clientv3.LeaseID(moved.Lease) != id {
			return errNoSuchGrant
		}
		revision = moved.ModRevision
	}
	c.tasks.Go(func() {
		if task.Sleep(c.life, time.Until(l.takenUntil)) {
			_, _, _ = c.store.Write(c.life, time.Now(), &store.Change{If: l.recordsAt(revision), Delete: l.keys()})
		}
	})
	return nil
}

// keepMoving follows a move that failed. Until it succeeds the keys stay on the lock's own lease, which is renewed.
func (l *Lock) keepMoving() {
	c := l.client
	pauses := task.Backoff(c.store.Hedger.Delay, c.cfg.TTL)
	for task.Sleep(c.life, pauses.NextBackOff()) && time.Now().Before(l.takenUntil) {
		if err := l.moveToLapsingLease(c.life); err == nil || errors.Is(err, ErrLost) {
			return
		}
	}
}
