package etcdlock

import (
	"context"
	"errors"
	"iter"
	"time"

	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// observeRetry is how long an observer waits after a read that failed.
	observeRetry = time.Second
	// observePause is the least time between an observer's reads, so that a busy lock costs etcd few reads.
	observePause = 20 * time.Millisecond
)

// Observe yields the holder of a lock now, and then each change. A Token of 0 means that the lock is free. Observe
// takes no lock. A slow reader misses some changes, but never gets an older state after a newer state.
//
// An outage is yielded once, as [ErrUnavailable], and the current holder is yielded when etcd is back. Any other error,
// such as the end of ctx, is the last thing yielded.
func (c *Client) Observe(ctx context.Context, name string) iter.Seq2[Grant, error] {
	return func(yield func(Grant, error) bool) {
		if err := checkName(name); err != nil {
			yield(Grant{}, err)
			return
		}
		o := observer{client: c, key: c.Key(name), changed: make(chan struct{}, 1), stop: func() {}}
		defer func() { o.stop() }()
		var shown Grant
		var outage bool
		for {
			var read store.Read
			err := c.call(ctx, "observe", name, func(ctx context.Context) (err error) {
				read, err = o.next(ctx)
				return err
			})
			switch now := grantOf(name, read.Found); {
			case err == nil:
				if (now != shown || outage) && !yield(now, nil) {
					return
				}
				shown, outage = now, false
			case !errors.Is(err, ErrUnavailable):
				yield(Grant{}, err)
				return
			case ctx.Err() != nil: // Not an outage: the next c.call returns the context's error.
			case !outage:
				if outage = true; !yield(Grant{}, err) {
					return
				}
			}
		}
	}
}

// An observer reads the record again whenever the watch reports a change, so it need not store the watch's events.
type observer struct {
	client   *Client
	key      string
	changed  chan struct{}
	stop     func()
	readAt   time.Time
	failed   bool
	revision int64
}

// next reads the record, once it may have changed.
func (o *observer) next(ctx context.Context) (store.Read, error) {
	if !o.readAt.IsZero() {
		var retry <-chan time.Time
		if o.failed {
			retry = time.After(task.Jitter(observeRetry))
		}
		select {
		case <-o.changed:
		case <-retry:
		case <-ctx.Done():
		}
		task.Sleep(ctx, observePause-time.Since(o.readAt))
	}
	o.readAt = time.Now()
	reads, err := o.client.store.Read(ctx, o.key)
	if o.failed = err != nil; o.failed {
		return store.Read{}, err
	}
	read := reads[0]
	if read.Revision < o.revision {
		return store.Read{}, store.Rewound("revision", read.Revision, o.revision)
	}
	if o.revision == 0 {
		o.stop = o.client.watches.Follow(o.key, read.Revision, func(bool) { task.Poke(o.changed) })
	}
	o.revision = read.Revision
	return read, nil
}
