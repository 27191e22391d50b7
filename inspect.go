package etcdlock

import (
	"context"
	"iter"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const listPage = 1000

// Record is a held lock, as etcd had it a moment ago.
type Record struct {
	Grant Grant
	// ExpiresIn is the time left on the lease, rounded down to whole seconds. It is for people: a holder goes by
	// [Lock.ValidUntil]. It is zero for a key that was written by hand without a lease, which never expires.
	ExpiresIn time.Duration
}

// Inspect says who holds a lock. If nobody does, the error matches [ErrNotHeld].
func (c *Client) Inspect(ctx context.Context, name string) (record Record, err error) {
	if err := checkName(name); err != nil {
		return Record{}, err
	}
	err = c.call(ctx, "inspect", name, func(ctx context.Context) error {
		record, err = c.inspect(ctx, name)
		return err
	})
	return record, err
}

func (c *Client) inspect(ctx context.Context, name string) (Record, error) {
	key := recordKey(c.cfg.Prefix, name)
	read, _, err := c.reads.do(ctx, key)
	switch {
	case err != nil:
		return Record{}, err
	case read.record == nil:
		return Record{}, ErrNotHeld
	case read.record.Lease == 0:
		return Record{Grant: grantOf(name, read.record)}, nil
	}
	left, err := ask(ctx, c, c.clock(), func(ctx context.Context) (*clientv3.LeaseTimeToLiveResponse, error) {
		return c.etcd.TimeToLive(ctx, clientv3.LeaseID(read.record.Lease))
	})
	if err != nil {
		return Record{}, err
	}
	// An unknown lease may have ended since the read, or a former leader may have answered. Only a read can tell.
	if left.GrantedTTL == 0 {
		again, _, err := c.reads.do(ctx, key)
		if err != nil {
			return Record{}, err
		}
		if !grantOf(name, read.record).matches(again.record) {
			return Record{}, ErrNotHeld
		}
	}
	return Record{Grant: grantOf(name, read.record), ExpiresIn: time.Duration(max(left.TTL, 0)) * time.Second}, nil
}

// List yields the locks that are held, shard by shard and by name within each, reading a page at a time. It is no
// snapshot: a lock that is held throughout appears once, and one that comes or goes meanwhile at most once. An error is
// the last thing yielded.
func (c *Client) List(ctx context.Context) iter.Seq2[Grant, error] {
	return func(yield func(Grant, error) bool) {
		for shard := range Shards {
			dir := shardDir(c.cfg.Prefix, shard)
			for from, more := dir, true; more; {
				page, err := c.page(ctx, from, clientv3.GetPrefixRangeEnd(dir))
				if err != nil {
					yield(Grant{}, err)
					return
				}
				for _, record := range page.Kvs {
					from = string(record.Key) + "\x00"
					name := strings.TrimPrefix(string(record.Key), dir)
					if name != "" && Shard(name) == shard && !yield(grantOf(name, record), nil) {
						return
					}
				}
				more = page.More
			}
		}
	}
}

func (c *Client) page(ctx context.Context, from, end string) (page *clientv3.GetResponse, err error) {
	err = c.call(ctx, "list", c.cfg.Prefix, func(ctx context.Context) error {
		page, err = ask(ctx, c, c.clock(), func(ctx context.Context) (*clientv3.GetResponse, error) {
			return c.etcd.Get(ctx, from, clientv3.WithRange(end), clientv3.WithLimit(listPage))
		})
		return err
	})
	return page, err
}
