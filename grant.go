package etcdlock

import (
	"cmp"
	"context"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

var errNoSuchGrant = fmt.Errorf("%w: it has no record with this holder and token", ErrLost)

// Grant names one acquisition. Its three fields are all that another process needs to renew or release it. They are no
// secret: anyone who can read the prefix can learn them.
type Grant struct {
	Name   string `json:"name"`
	Holder string `json:"holder"`
	Token  Token  `json:"token"`
}

func grantOf(name string, record *mvccpb.KeyValue) Grant {
	return Grant{Name: name, Holder: string(record.Value), Token: Token(record.ModRevision)}
}

func (g Grant) matches(record *mvccpb.KeyValue) bool {
	return record != nil && g == grantOf(g.Name, record)
}

func (g Grant) check() error {
	return cmp.Or(checkName(g.Name), checkHolder(g.Holder), checkToken(g.Token))
}

// Release frees a grant, from any process, if its name, holder and token all match the record. Otherwise it changes
// nothing, and the error matches [ErrLost]. If the record is gone and an unanswered attempt of this same call may be
// what removed it, Release returns nil.
func (c *Client) Release(ctx context.Context, g Grant) error {
	if err := g.check(); err != nil {
		return err
	}
	// The lease is left to lapse: this Client cannot know that it carries nothing else.
	key := recordKey(c.cfg.Prefix, g.Name)
	err := c.call(ctx, "release", g.Name, func(ctx context.Context) error {
		_, err := c.remove(ctx, key, g.Token, clientv3.Compare(clientv3.Value(key), "=", g.Holder))
		return err
	})
	c.events.add(Event{Kind: releaseKind(err), Grant: g, Err: err})
	return err
}

// remove deletes a record if it has this token and owner. It never takes its own work for a loss.
func (c *Client) remove(ctx context.Context, key string, token Token, owner clientv3.Cmp) (doubt bool, err error) {
	before := max(c.revision.Load(), int64(token))
	out, doubt, err := c.releases.do(ctx, deleteIf(key, token, owner))
	if err != nil || out.wrote {
		return doubt, err
	}
	// A record from before the call shows that no attempt of ours deleted anything.
	if doubt && (out.record == nil || out.record.ModRevision > before) {
		return true, nil
	}
	return doubt, errNoSuchGrant
}
