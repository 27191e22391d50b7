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
		c.observe(ctx, name, yield)
	}
}

// observe reads the record again whenever the watch reports a change, so it need not store the watch's events.
func (c *Client) observe(ctx context.Context, name string, yield func(Grant, error) bool) {
	key, changed, stop := c.Key(name), make(chan struct{}, 1), func() {}
	defer func() { stop() }()
	var latest store.Read
	var shown Grant
	var outage bool
	for {
		readAt := time.Now()
		err := c.call(ctx, "observe", name, func(ctx context.Context) error {
			reads, err := c.store.Read(ctx, key)
			switch {
			case err != nil:
				return err
			case reads[0].Revision < latest.Revision:
				return store.Rewound("revision", reads[0].Revision, latest.Revision)
			case latest.Revision == 0:
				stop = c.watches.Follow(key, reads[0].Revision, func(bool) { task.Poke(changed) })
			}
			latest = reads[0]
			return nil
		})
		switch now := grantOf(name, latest.Found); {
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

		var retry <-chan time.Time
		if outage {
			retry = time.After(task.Jitter(observeRetry))
		}
		select {
		case <-changed:
		case <-retry:
		case <-ctx.Done():
		case <-c.life.Done():
		}
		task.Sleep(ctx, observePause-time.Since(readAt))
	}
}
