package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

var (
	errLeaseEnded = fmt.Errorf("%w: its lease has ended", ErrLost)
	errOldLeader  = fmt.Errorf("%w: a former leader answered the keepalive", ErrUnavailable)
)

// judge says whether a renewal counts, given a keepalive and a linearizable read that showed the record unchanged.
//
// A keepalive alone proves no quorum: a deposed leader still answers, and extends nothing. If the read saw no newer
// term, then either the keepalive reached the real leader, or a later leader gives the lease a whole TTL on taking
// over. Both come after the earlier of the two sends, so that is where the lock's time is counted from.
func judge(ka keepalive, read outcome) error {
	switch {
	case read.term > ka.term:
		return errOldLeader
	case ka.ttl <= 0:
		return errLeaseEnded
	default:
		return nil
	}
}

// watch begins the upkeep of a lock that has been held for more than a moment.
func (l *Lock) watch() {
	c := l.client
	stop := c.holderWatches.subscribe(l.grant.Name, int64(l.grant.Token), func(_ int64, certain bool) {
		if certain {
			l.end(errRemoved)
		} else {
			c.spawn(l.recheck)
		}
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.errLocked() != nil {
		stop()
		return
	}
	l.unwatch = stop
	l.upkeep = time.AfterFunc(c.untilRenewal(l.lease), func() { c.spawn(l.renew) })
}

// recheck reads the record after a gap in the watch. If the read fails, the next renewal makes up for it.
func (l *Lock) recheck() {
	if read, _, err := l.client.reads.do(l.ctx, l.key); err == nil && !l.owns(read.record) {
		l.end(errRemoved)
	}
}

func (l *Lock) owns(record *mvccpb.KeyValue) bool {
	return l.grant.matches(record) && clientv3.LeaseID(record.Lease) == l.lease.id
}

// untilRenewal rounds the time of a lease's next renewal down to a tenth of RenewEvery, so that renewals which are due
// at about the same time travel together.
func (c *Client) untilRenewal(l lease) time.Duration {
	due := (l.confirmed.Sub(c.born) + c.cfg.RenewEvery).Truncate(c.cfg.RenewEvery / 10)
	return due - time.Since(c.born)
}

// renew tries until a renewal counts or the lock ends.
func (l *Lock) renew() {
	pauses := newBackoff(10*time.Millisecond, l.client.patience())
	for l.Err() == nil {
		sent := time.Now()
		ttl, err := l.renewOnce()
		switch {
		case err == nil:
			l.renewed(sent, ttl)
			return
		case errors.Is(err, ErrLost):
			l.end(err)
		case errors.Is(err, ErrUnavailable):
			l.renewalFailed(err)
			sleep(l.ctx, pauses.NextBackOff())
		default: // Such as a changed password, where each try costs a login: all the locks try together, and seldom.
			l.renewalFailed(err)
			step := l.client.cfg.RenewEvery / 3
			sleep(l.ctx, step-time.Since(l.client.born)%step)
		}
	}
}

// renewOnce sends a keepalive and its confirming read side by side, and returns the lease's TTL.
func (l *Lock) renewOnce() (time.Duration, error) {
	c := l.client
	// Silence is reported while there is still time to act on it, but the requests go on: the link may just be slow.
	defer time.AfterFunc(c.cfg.TTL/3, func() { l.renewalFailed(errNoAnswer) }).Stop()

	pending := c.keepalives.submit(l.lease.id)
	read, _, readErr := c.reads.do(l.ctx, l.key)
	if readErr == nil && !l.owns(read.record) {
		l.end(errRemoved)
	}
	ka, _, err := c.keepalives.wait(l.ctx, pending)
	switch {
	case readErr != nil:
		return 0, readErr
	case err != nil:
		return 0, err
	default:
		return ka.ttl, judge(ka, read)
	}
}

func (l *Lock) renewed(sent time.Time, ttl time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.errLocked() != nil {
		return
	}
	l.lease.confirmed, l.lease.ttl, l.failure = sent, ttl, nil
	l.expiry.Reset(time.Until(l.lease.validUntil()))
	l.upkeep.Reset(l.client.untilRenewal(l.lease))
	l.client.events.add(l.event(EventRenewed, nil))
}

func (l *Lock) renewalFailed(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.errLocked() == nil {
		l.failure = err
		l.client.events.add(l.event(EventRenewalFailed, err))
	}
}

// Renew extends a grant by its lease's TTL, once, and returns until when it can be trusted. It works from any process,
// and only if the name, holder and token all match the record: otherwise the error matches [ErrLost]. It is for
// grants that were detached, since a [Lock] renews itself.
func (c *Client) Renew(ctx context.Context, g Grant) (validUntil time.Time, err error) {
	if err := g.check(); err != nil {
		return time.Time{}, err
	}
	err = c.call(ctx, "renew", g.Name, func(ctx context.Context) error {
		for began := time.Now(); ; {
			validUntil, err = c.renewGrant(ctx, g)
			if !errors.Is(err, errOldLeader) || time.Since(began) > requestTimeout || !sleep(ctx, jitter(firstPoll)) {
				return err
			}
		}
	})
	c.events.add(Event{Kind: renewalKind(err), Grant: g, Err: err})
	return validUntil, err
}

// renewGrant needs the read first, to learn the lease. It keeps off the Client's own keepalive streams, because a
// lease that has expired, as this one may have, blocks its stream until etcd has revoked it.
func (c *Client) renewGrant(ctx context.Context, g Grant) (time.Time, error) {
	sent := time.Now()
	read, _, err := c.reads.do(ctx, recordKey(c.cfg.Prefix, g.Name))
	if err != nil {
		return time.Time{}, err
	}
	if !g.matches(read.record) {
		return time.Time{}, errNoSuchGrant
	}
	ka, err := ask(ctx, c, c.clock(), func(ctx context.Context) (keepalive, error) {
		resp, err := c.etcd.KeepAliveOnce(ctx, clientv3.LeaseID(read.record.Lease))
		if resp != nil { // "Lease not found" comes with a reply, and is judged too: a former leader may say it.
			return keepaliveOf(resp.TTL, resp.ResponseHeader), nil
		}
		return keepalive{}, newStreamError(err)
	})
	if err != nil {
		return time.Time{}, err
	}
	if err := judge(ka, read); err != nil {
		return time.Time{}, err
	}
	renewed := lease{ttl: ka.ttl, confirmed: sent}
	if renewed.expired(time.Now()) {
		return time.Time{}, fmt.Errorf("%w: the renewal was answered too late to count", ErrUnavailable)
	}
	return renewed.validUntil(), nil
}
