package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/etcdlock/etcdlock"
)

const longUsage = "also show since when, for how long, the key in etcd, and the note"

func statusCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [flags] NAME",
		Short: "Show who holds a lock, and for how long",
		Long:  statusHelp,
		Args:  exactArgs(1),
	}
	asJSON, long := cmd.Flags().Bool("json", false, "print a JSON object"), cmd.Flags().Bool("long", false, longUsage)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		var found etcdlock.Record
		err := s.briefly(func(ctx context.Context, client *etcdlock.Client) (err error) {
			found, err = client.Inspect(ctx, args[0])
			return err
		})
		if err != nil && !errors.Is(err, etcdlock.ErrNotHeld) {
			return err
		}
		r := s.recordOf(args[0], found, *long)
		if r.Held {
			r.ExpiresIn = new(found.ExpiresIn.Seconds())
		}
		switch {
		case *asJSON:
			err = printJSON(r)
		case r.Held:
			err = printTable([]record{r})
		case *long:
			_, err = fmt.Println(cell(r.Name), "is free: there is no key", cell(r.Key))
		default:
			_, err = fmt.Println(cell(r.Name), "is free")
		}
		return err
	}
	return cmd
}

func listCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list [flags] [PREFIX]",
		Short: "Show the locks that are held, or those whose names begin with PREFIX",
		Long:  listHelp,
	}
	asJSON, long := cmd.Flags().Bool("json", false, "print a JSON array"), cmd.Flags().Bool("long", false, longUsage)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if len(args) > 1 {
			return usage("usage: %s", cmd.UseLine())
		}
		var held []etcdlock.Record
		prefix := strings.Join(args, "")
		err := s.briefly(func(ctx context.Context, client *etcdlock.Client) error {
			for grant, err := range client.ListPrefix(ctx, prefix) {
				if err != nil {
					return err
				}
				held = append(held, etcdlock.Record{Grant: grant})
			}
			if *asJSON || *long {
				return s.addNotes(ctx, prefix, held)
			}
			return nil
		})
		if err != nil {
			return err
		}
		records := make([]record, len(held))
		for i, found := range held {
			records[i] = s.recordOf(found.Grant.Name, found, *long)
		}
		slices.SortFunc(records, func(a, b record) int { return strings.Compare(a.Name, b.Name) })
		switch {
		case *asJSON:
			return printJSON(records)
		case *long && len(records) == 0:
			say(fmt.Sprintf("no such lock is held under --prefix %s", cell(s.prefix)))
		}
		return printTable(records)
	}
	return cmd
}
