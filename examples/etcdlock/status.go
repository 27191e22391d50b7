package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/etcdlock/etcdlock"
)

const longUsage = "also show since when, for how long, the key, and the note"

func statusCommand(s *settings, flags *pflag.FlagSet) runner {
	asJSON, long := flags.Bool("json", false, "print a JSON object"), flags.Bool("long", false, longUsage)
	return func(args []string) error {
		return s.briefly(func(ctx context.Context, client *etcdlock.Client) error {
			found, err := client.Inspect(ctx, args[0])
			if errors.Is(err, etcdlock.ErrNotHeld) {
				err = s.keyForName(args[0])
			}
			if err != nil {
				return err
			}
			r := recordOf(client, args[0], found.Grant, *long)
			if r.setNote(found.Note, found.Since); r.Held {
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
		})
	}
}

func listCommand(s *settings, flags *pflag.FlagSet) runner {
	asJSON, long := flags.Bool("json", false, "print a JSON array"), flags.Bool("long", false, longUsage)
	holder := flags.String("holder", "", "show only the locks of the holder `NAME`")
	return func(args []string) error {
		prefix, records := strings.Join(args, ""), []record{}
		err := s.briefly(func(ctx context.Context, client *etcdlock.Client) error {
			for grant, err := range client.ListPrefix(ctx, prefix) {
				if err != nil {
					return err
				}
				if *holder == "" || *holder == grant.Holder {
					records = append(records, recordOf(client, grant.Name, grant, *long))
				}
			}
			slices.SortFunc(records, func(a, b record) int { return strings.Compare(a.Name, b.Name) })
			if *asJSON || *long {
				return s.addNotes(ctx, records)
			}
			return nil
		})
		// An empty list looks like an answer, so the slips that lead to one are named.
		switch folder := s.locks.Prefix; {
		case err != nil:
			return err
		case len(records) > 0:
		case prefix == "" && !strings.HasPrefix(folder, "/"):
			say("no lock is held in etcd's folder %q; for names that begin with that, leave out the word --prefix", folder)
		case strings.HasPrefix(prefix+"/", s.folder()) && prefix != "" || strings.HasSuffix(prefix, "*"):
			say("no name begins with %q; want the beginning of a lock's name, and not a key or a pattern", prefix)
		case *long && !*asJSON:
			say("no such lock is held under --prefix %s", cell(folder))
		}
		if *asJSON {
			return printJSON(records)
		}
		return printTable(records)
	}
}
