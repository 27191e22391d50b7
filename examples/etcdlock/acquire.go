package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/etcdlock/etcdlock"
)

var errNoHolder = usage("want --holder, the same for acquire, renew and release")

func acquireCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "acquire [flags] NAME",
		Short: "Take a lock for one lease, and print its token",
		Long:  acquireHelp,
		Args:  exactArgs(1),
	}
	waiting := newWaiting(cmd, os.Stderr) // stdout is for the token
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if s.holder == "" {
			return errNoHolder
		}
		return s.withClient(etcdlock.Config{}, func(ctx context.Context, client *etcdlock.Client) error {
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
			_, err = lock.Detach()
			return err
		})
	}
	return cmd
}

func renewCommand(s *settings) *cobra.Command {
	return &cobra.Command{
		Use:   "renew [flags] NAME TOKEN",
		Short: "Start a lock's lease again",
		Long:  renewHelp,
		Args:  exactArgs(2),
		RunE: func(_ *cobra.Command, args []string) error {
			if s.holder == "" {
				return errNoHolder
			}
			token, err := etcdlock.ParseToken(args[1])
			if err != nil {
				return err
			}
			return s.briefly(func(ctx context.Context, client *etcdlock.Client) error {
				// A script that asked for more than it got would work on unlocked. A renewal is good for 9/10 of a lease.
				wanted := time.Now().Add(s.ttl.Duration / 10 * 9)
				until, err := client.Renew(ctx, etcdlock.Grant{Name: args[0], Holder: s.holder, Token: token})
				if err == nil && s.flags.Changed("ttl") && until.Before(wanted) {
					return usage("%q was renewed for less than --ttl %v: only acquire sets a lease's length", args[0], &s.ttl)
				}
				return err
			})
		},
	}
}

func releaseCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "release [flags] NAME TOKEN",
		Short: "Free the grant that has this token",
		Long:  releaseHelp,
		Args:  exactArgs(2),
	}
	force := cmd.Flags().Bool("force", false, "in place of --holder: free the grant whoever holds it")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if *force == (s.holder != "") {
			return usage("want either --holder, the same as for acquire, or --force")
		}
		token, err := etcdlock.ParseToken(args[1])
		if err != nil {
			return err
		}
		return s.briefly(func(ctx context.Context, client *etcdlock.Client) error {
			grant := etcdlock.Grant{Name: args[0], Holder: s.holder, Token: token}
			if *force {
				found, err := client.Inspect(ctx, grant.Name)
				if err != nil && !errors.Is(err, etcdlock.ErrNotHeld) {
					return err
				}
				if found.Grant.Token != token {
					return fmt.Errorf("release %q: %w: it has no record with this token", grant.Name, etcdlock.ErrLost)
				}
				grant = found.Grant
			}
			return client.Release(ctx, grant)
		})
	}
	return cmd
}
