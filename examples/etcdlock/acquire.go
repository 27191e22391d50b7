package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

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
			defer lock.Release(ctx) //nolint:errcheck // only for a token that was not handed over; the lease backs it up
			// After a wait, the grant may be on the lease of an earlier attempt, and the script counts on a whole one.
			if _, err := client.Renew(ctx, lock.Grant()); err != nil {
				return err
			}
			if _, err := fmt.Println(lock.Token()); err != nil {
				return &exitError{exitOther, err}
			}
			if !flags.Changed("ttl") {
				say("%q is held for only %v unless it is renewed; --ttl sets that time", args[0], s.locks.TTL)
			}
			_, err = lock.Detach()
			return err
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
			// A script that asked for more than it got would work on unlocked. A renewal is good for 9/10 of a lease.
			wanted := time.Now().Add(s.ttl.Duration / 10 * 9)
			until, err := client.Renew(ctx, grant)
			if err == nil && flags.Changed("ttl") && until.Before(wanted) {
				return usage("%q was renewed for less than --ttl %v: only acquire sets a lease's length", args[0], &s.ttl)
			}
			return err
		})
	}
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
