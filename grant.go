package etcdlock

import (
	"cmp"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/store"
)

// Grant identifies one acquisition. Its three fields are all that another process needs to renew or release it. They
// are no secret: anyone who can read the prefix can learn them.
type Grant struct {
	Name   string `json:"name"`
	Holder string `json:"holder"`
	Token  Token  `json:"token"`
}

// grantOf reads a record, which is nil for a free lock.
func grantOf(name string, record *mvccpb.KeyValue) Grant {
	if record == nil {
		return Grant{Name: name}
	}
	return Grant{Name: name, Holder: string(record.Value), Token: Token(record.ModRevision)}
}

func (g Grant) check() error {
	return cmp.Or(checkName(g.Name), checkHolder(g.Holder), checkToken(g.Token))
}

var errNoSuchGrant = fmt.Errorf("%w: it has no record with this holder and token", ErrLost)

// whyLost returns the error for a grant that does not match the record, which is nil if the lock is free.
func (g Grant) whyLost(record *mvccpb.KeyValue) error {
	if record != nil && string(record.Value) == g.Holder && Token(record.CreateRevision) == g.Token {
		return fmt.Errorf("%w: Detach, or a release within WithMinHold, has replaced this token; "+
			"read a lock's Grant after Detach and not before", ErrLost)
	}
	return errNoSuchGrant
}

// Cmp is [Lock.Cmp] for work that has no Lock, such as that of [Client.Do]. The comparison is always false for a token below 1.
func (c *Client) Cmp(name string, token Token) clientv3.Cmp {
	if token < 1 {
		token = -1 // An absent key has a mod revision of 0.
	}
	return store.HasRevision(c.Key(name), int64(token))
}
