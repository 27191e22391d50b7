package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/etcdlock/etcdlock"
)

// record is a lock as status and list show it. The pointers are nil for what is not known, since zero is a value.
type record struct {
	Name      string         `json:"name"`
	Held      bool           `json:"held"`
	Holder    *string        `json:"holder,omitempty"`
	Token     etcdlock.Token `json:"token,omitempty"`
	Shard     int            `json:"shard"`
	ExpiresIn *float64       `json:"expires_in_seconds,omitempty"`
}

func heldRecord(g etcdlock.Grant) record {
	return record{Name: g.Name, Held: true, Holder: &g.Holder, Token: g.Token, Shard: etcdlock.Shard(g.Name)}
}

func statusCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{Use: "status [flags] NAME", Short: "Show who holds a lock, and for how long", Args: exactArgs(1)}
	asJSON := cmd.Flags().Bool("json", false, "print a JSON object")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		r := record{Name: args[0], Shard: etcdlock.Shard(args[0])}
		err := s.briefly(func(ctx context.Context, client *etcdlock.Client) error {
			found, err := client.Inspect(ctx, r.Name)
			if err == nil {
				r = heldRecord(found.Grant)
				r.ExpiresIn = new(found.ExpiresIn.Seconds())
			}
			return err
		})
		switch {
		case err != nil && !errors.Is(err, etcdlock.ErrNotHeld):
			return err
		case *asJSON:
			return printJSON(r)
		case r.Held:
			return printTable([]record{r})
		}
		_, err = fmt.Println(cell(r.Name), "is free")
		return err
	}
	return cmd
}

func listCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{Use: "list [flags]", Short: "Show the locks that are held", Args: exactArgs(0)}
	asJSON := cmd.Flags().Bool("json", false, "print a JSON array")
	cmd.RunE = func(*cobra.Command, []string) error {
		records := []record{}
		err := s.briefly(func(ctx context.Context, client *etcdlock.Client) error {
			for grant, err := range client.List(ctx) {
				if err != nil {
					return err
				}
				records = append(records, heldRecord(grant))
			}
			return nil
		})
		if err != nil {
			return err
		}
		slices.SortFunc(records, func(a, b record) int { return strings.Compare(a.Name, b.Name) })
		if *asJSON {
			return printJSON(records)
		}
		return printTable(records)
	}
	return cmd
}

func printTable(held []record) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for i, r := range held {
		header := "NAME\tHOLDER\tTOKEN\tSHARD"
		row := fmt.Sprintf("%s\t%s\t%d\t%d", cell(r.Name), cell(*r.Holder), r.Token, r.Shard)
		if r.ExpiresIn != nil {
			header += "\tLEFT"
			row += fmt.Sprintf("\t%.0fs", *r.ExpiresIn)
		}
		if i == 0 {
			fmt.Fprintln(w, header)
		}
		fmt.Fprintln(w, row)
	}
	return w.Flush()
}
