package etcdlock

import (
	"cmp"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/store"
)

// Grant names one acquisition. Its three fields are all that another process needs to renew or release it. They are no
// secret: anyone who can read the prefix can learn them.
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

// Cmp is [Lock.Cmp] for work that has no Lock, such as that of [Client.Do]. It never holds for a token below 1.
func (c *Client) Cmp(name string, token Token) clientv3.Cmp {
	if token < 1 {
		token = -1 // An absent key has a mod revision of 0.
	}
	return store.HasRevision(recordKey(c.cfg.Prefix, name), int64(token))
}
