package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"github.com/etcdlock/etcdlock"
)

const holderUsage = "who holds it: the same `NAME` for acquire, renew and release"

var errNoHolder = usage("want --holder, the same for acquire, renew and release")

func acquireCommand(s *settings, flags *pflag.FlagSet) runner {
	flags.StringVar(&s.locks.Holder, "holder", "", holderUsage)
	waiting := newWaiting(s, flags, os.Stderr) // stdout is for the token
	return func(args []string) error {
		if err := waiting.check(flags); err != nil {
			return err
		}
		if s.locks.Holder == "" {
			return errNoHolder
		}
		return s.withClient(func(ctx context.Context, client *etcdlock.Client) error {
			lock, err := waiting.acquire(ctx, client, args[0])
			if err != nil {
				return err
			}
			// Detach makes a new grant with a whole lease, so the token is read only afterwards. After a failure nobody
			// has a token, so the lock is released; if that fails too, the lease ends it.
			if _, err := lock.Detach(); err != nil {
				_ = lock.Release(ctx)
				return err
			}
			if _, err := fmt.Println(lock.Token()); err != nil {
				_ = client.Release(context.WithoutCancel(ctx), lock.Grant())
				return &exitError{exitOther, err}
			}
			if !flags.Changed("ttl") {
				say("%q is held for only %v unless it is renewed; --ttl sets that time", args[0], s.locks.TTL)
			}
			return nil
		})
	}
}

// grantOf reads the arguments NAME TOKEN.
func (s *settings) grantOf(args []string) (etcdlock.Grant, error) {
	if len(args) < 2 {
		return etcdlock.Grant{}, usage("want the lock's token after its name: acquire prints it, and etcdlock status NAME shows it")
	}
	token, err := etcdlock.ParseToken(args[1])
	return etcdlock.Grant{Name: args[0], Holder: s.locks.Holder, Token: token}, err
}

func releaseCommand(s *settings, flags *pflag.FlagSet) runner {
	flags.StringVar(&s.locks.Holder, "holder", "", holderUsage)
	force := flags.Bool("force", false, "in place of --holder: free the grant whoever holds it")
	return func(args []string) error {
		grant, err := s.grantOf(args)
		if err != nil {
			return err
		}
		if *force == (grant.Holder != "") {
			return usage("want either --holder, the same as for acquire, or --force")
		}
		return s.briefly(func(ctx context.Context, client *etcdlock.Client) error {
			if *force {
				found, err := client.Inspect(ctx, grant.Name)
				if err != nil && !errors.Is(err, etcdlock.ErrNotHeld) {
					return err
				}
				if found.Grant.Token != grant.Token {
					return fmt.Errorf("release %q: %w: it has no record with this token", grant.Name, etcdlock.ErrLost)
				}
				grant = found.Grant
			}
			return client.Release(ctx, grant)
		})
	}
}
