package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/pflag"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
)

func renewCommand(s *settings, flags *pflag.FlagSet) runner {
	flags.StringVar(&s.locks.Holder, "holder", "", holderUsage)
	flags.Var(&s.ttl, "ttl", "exit 64 if the lease is shorter than this")
	flags.Lookup("ttl").DefValue = ""
	return func(args []string) error {
		grant, err := s.grantOf(args)
		if err != nil {
			return err
		}
		if grant.Holder == "" {
			return errNoHolder
		}
		return s.briefly(func(ctx context.Context, client *etcdlock.Client) error {
			began := time.Now()
			until, err := client.Renew(ctx, grant)
			if err != nil {
				return err
			}
			// A script that got less than it thinks would work on unlocked. A renewal is good for 9/10 of a lease, and
			// a lease that Renew left alone is at least a second short of that, since etcd rounds the time left down.
			switch ttl, err := leaseLength(ctx, s.conn, client.Key(grant.Name), grant.Token); {
			case err != nil:
				return err
			case until.Sub(began) < ttl/10*9-time.Second/2:
				return fmt.Errorf("%q was not renewed, because its lease carries another lock too, and it has %v left; "+
					"renew only what acquire or Detach has handed over", grant.Name, time.Until(until).Truncate(time.Second))
			case flags.Changed("ttl") && ttl < s.locks.TTL:
				return usage("%q was renewed for less than --ttl %v: only acquire sets a lease's length", grant.Name, &s.ttl)
			}
			return nil
		})
	}
}

// leaseLength returns the TTL of a grant that the library has just seen.
func leaseLength(ctx context.Context, etcd *connect.Conn, key string, token etcdlock.Token) (time.Duration, error) {
	record, err := connect.Ask(ctx, func(ctx context.Context) (*clientv3.GetResponse, bool, error) {
		found, err := etcd.Get(ctx, key)
		return found, err == nil && found.Count == 1 && found.Kvs[0].ModRevision == int64(token), err
	})
	if err != nil {
		return 0, err
	}
	return connect.Ask(ctx, func(ctx context.Context) (time.Duration, bool, error) {
		lease, err := etcd.TimeToLive(ctx, clientv3.LeaseID(record.Kvs[0].Lease))
		if err != nil {
			return 0, false, err
		}
		return time.Duration(lease.GrantedTTL) * time.Second, lease.GrantedTTL > 0, nil
	})
}
