package etcdlock

import (
	"context"
	"iter"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/note"
)

// Record is a held lock, as etcd had it a moment ago.
type Record struct {
	Grant Grant
	// ExpiresIn is the time left on the lease, rounded down to whole seconds. It is meant for display: a holder should use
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
	for doubted := (Grant{}); ; {
		reads, err := c.store.Read(ctx, c.Key(name), note.Key(c.cfg.Prefix, name))
		if err != nil {
			return Record{}, err
		}
		found := reads[0].Found
		if found == nil {
			return Record{}, ErrNotHeld
		}
		record := Record{Grant: grantOf(name, found)}
		record.Note, record.Since = note.Read(reads[1].Found, found.ModRevision)
		if found.Lease == 0 || record.Grant == doubted {
			return record, nil
		}
		state, err := c.store.TimeLeft(ctx, clientv3.LeaseID(found.Lease))
		if err != nil {
			return Record{}, err
		}
		if record.ExpiresIn = state.Left; state.TTL > 0 {
			return record, nil
		}
		// Either the lease ended after the read, or a former leader answered, so read again. Even if the lease has ended, the
		// name need never have been free, since a record can move to another lease.
		doubted = record.Grant
	}
}

// List yields the locks that are held, shard by shard and by name within each. It reads the first 1,000 locks of every
// shard concurrently, and the rest a page at a time. The result is not a snapshot: a lock that is held throughout appears
// once, and a lock that is granted or released meanwhile appears at most once. After yielding an error, List stops.
func (c *Client) List(ctx context.Context) iter.Seq2[Grant, error] { return c.ListPrefix(ctx, "") }

// ListPrefix is [Client.List] for the names that begin with prefix. It reads no other names from etcd.
func (c *Client) ListPrefix(ctx context.Context, prefix string) iter.Seq2[Grant, error] {
	return func(yield func(Grant, error) bool) {
		if err := checkText("prefix", prefix, maxNameBytes); err != nil && prefix != "" {
			yield(Grant{}, err)
			return
		}
		pages := make([]page, Shards)
		var wg sync.WaitGroup
		for shard := range pages {
			wg.Go(func() { pages[shard] = c.readPage(ctx, shard, prefix, c.cfg.Prefix+shardDir(shard)+prefix) })
		}
		wg.Wait()
		for shard, p := range pages {
			for ; p.err == nil; p = c.readPage(ctx, shard, prefix, p.next) {
				for _, g := range p.grants {
					if !yield(g, nil) {
						return
					}
				}
				if p.next == "" {
					break
				}
			}
			if p.err != nil {
				yield(Grant{}, p.err)
				return
			}
		}
	}
}

// A page is some of a shard's grants, in order.
type page struct {
	grants []Grant
	next   string // the key that the next page begins at; "" if this is the last
	err    error
}

func (c *Client) readPage(ctx context.Context, shard int, prefix, from string) (p page) {
	dir := c.cfg.Prefix + shardDir(shard)
	p.err = c.call(ctx, "list", c.cfg.Prefix, func(ctx context.Context) error {
		records, more, err := c.store.Page(ctx, from, clientv3.GetPrefixRangeEnd(dir+prefix))
		for _, record := range records {
			if key := string(record.Key); isRecord(c.cfg.Prefix, key) {
				p.grants = append(p.grants, grantOf(strings.TrimPrefix(key, dir), record))
			}
		}
		if more {
			p.next = string(records[len(records)-1].Key) + "\x00"
		}
		return err
	})
	return p
}
