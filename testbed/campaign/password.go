package main

import (
	"context"
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/testbed/campaign/observer"
)

const (
	root     = "root"
	user     = "worker"
	password = "not a secret"

	// cheapLogins keeps a run from testing the machine's speed at bcrypt.
	cheapLogins = "--bcrypt-cost=4"
)

// enablePasswords lets user write the library's keys, and the observer's keys that share their leases.
func enablePasswords(ctx context.Context, etcd *clientv3.Client) error {
	var err error
	done := func(_ any, failure error) { err = errors.Join(err, failure) }
	for _, name := range []string{root, user} {
		done(etcd.UserAdd(ctx, name, password))
		done(etcd.RoleAdd(ctx, name))
		done(etcd.UserGrantRole(ctx, name, name))
	}
	for _, prefix := range []string{observer.LibraryPrefix, observer.WitnessPrefix} {
		done(etcd.RoleGrantPermission(ctx, user, prefix, clientv3.GetPrefixRangeEnd(prefix),
			clientv3.PermissionType(clientv3.PermReadWrite)))
	}
	done(etcd.AuthEnable(ctx))
	return err
}
