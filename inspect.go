package etcdlock

import (
	"context"
	"iter"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/note"
)

// Record is a held lock, as etcd had it a moment ago.
type Record struct {
	Grant Grant
	// ExpiresIn is the time left on the lease, rounded down to whole seconds. It is for people: a holder goes by
	// [Lock.ValidUntil]. It is zero for a key that was written by hand without a lease, which never expires.
	ExpiresIn time.Duration
	// Note is the text of [WithNote], and Since is when the grant was asked for, by the holder's clock. Both are zero for
	// a grant without a note.
	Note  string
	Since time.Time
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
	reads, err := c.store.Read(ctx, key, note.Key(c.cfg.Prefix, name))
	if err != nil {
		return Record{}, err
	}
	found := reads[0].Found
	if found == nil {
		return Record{}, ErrNotHeld
	}
	record := Record{Grant: grantOf(name, found)}
	record.Note, record.Since = note.Read(reads[1].Found, found.ModRevision)
	if found.Lease == 0 {
		return record, nil
	}
	state, err := c.store.Lease(ctx, clientv3.LeaseID(found.Lease))
	if err != nil {
		return Record{}, err
	}
	// An unknown lease may have ended since the read, or a former leader may have answered. Only a read can tell.
	if record.ExpiresIn = state.Left; !state.Known {
		if reads, err = c.store.Read(ctx, key); err != nil {
			return Record{}, err
		}
		if grantOf(name, reads[0].Found) != record.Grant {
			return Record{}, ErrNotHeld
		}
	}
	return record, nil
}

// List yields the locks that are held, shard by shard and by name within each, reading a page at a time. It is no
// snapshot: a lock that is held throughout appears once, and one that comes or goes meanwhile at most once. An error is
// the last thing yielded.
func (c *Client) List(ctx context.Context) iter.Seq2[Grant, error] { return c.ListPrefix(ctx, "") }

// ListPrefix is [Client.List] for the names that begin with prefix. It reads no others.
func (c *Client) ListPrefix(ctx context.Context, prefix string) iter.Seq2[Grant, error] {
	return func(yield func(Grant, error) bool) {
		if err := checkText("prefix", prefix, maxNameBytes); err != nil && prefix != "" {
			yield(Grant{}, err)
			return
		}
		for shard := range Shards {
			dir := shardDir(c.cfg.Prefix, shard)
			for from, more := dir+prefix, true; more; {
				var page []*mvccpb.KeyValue
				if err := c.call(ctx, "list", c.cfg.Prefix, func(ctx context.Context) (err error) {
					page, more, err = c.store.Page(ctx, from, clientv3.GetPrefixRangeEnd(dir+prefix))
					return err
				}); err != nil {
					yield(Grant{}, err)
					return
				}
				for _, record := range page {
					from = string(record.Key) + "\x00"
					name := strings.TrimPrefix(string(record.Key), dir)
					if name != "" && Shard(name) == shard && !yield(grantOf(name, record), nil) {
						return
					}
				}
			}
		}
	}
}
