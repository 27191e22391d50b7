package main

import (
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/etcdlock/etcdlock"
)

// state is a lock as watch shows it. Here and below, a pointer is nil for what is not known, since zero is a value.
type state struct {
	Name   string         `json:"name"`
	Held   bool           `json:"held"`
	Holder *string        `json:"holder,omitempty"`
	Token  etcdlock.Token `json:"token,omitempty"`
}

func stateOf(name string, g etcdlock.Grant) state {
	if g.Token == 0 {
		return state{Name: name}
	}
	return state{Name: name, Held: true, Holder: &g.Holder, Token: g.Token}
}

// record is a lock as status and list show it.
type record struct {
	state
	Shard     int       `json:"shard"`
	ExpiresIn *float64  `json:"expires_in_seconds,omitempty"`
	Note      string    `json:"note,omitempty"`
	Since     time.Time `json:"since,omitzero"`
	Key       string    `json:"key,omitempty"` // with --long
}

func recordOf(client *etcdlock.Client, name string, g etcdlock.Grant, long bool) record {
	r := record{state: stateOf(name, g), Shard: etcdlock.Shard(name)}
	if long {
		r.Key = client.Key(name)
	}
	return r
}

func (r *record) setNote(text string, since time.Time) {
	if year := since.UTC().Year(); year >= 0 && year <= 9999 { // JSON has no other times, and one note must not fail a list.
		r.Note, r.Since = text, since.UTC()
	}
}

// printTable adds its optional columns at the end, since scripts count them.
func printTable(held []record) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for i, r := range held {
		header := "NAME\tHOLDER\tTOKEN\tSHARD"
		row := fmt.Sprintf("%s\t%s\t%d\t%d", cell(r.Name), cell(*r.Holder), r.Token, r.Shard)
		if r.ExpiresIn != nil {
			header += "\tLEFT"
			row += fmt.Sprintf("\t%.0fs", *r.ExpiresIn)
		}
		if r.Key != "" {
			since, age, note := "-", "-", "-"
			if !r.Since.IsZero() { // It is by the holder's clock, which may be ahead.
				since, note = r.Since.Local().Format(time.RFC3339), cell(r.Note)
				age = max(time.Since(r.Since), 0).Truncate(time.Second).String()
			}
			header += "\tSINCE\tFOR\tKEY\tNOTE"
			row += "\t" + strings.Join([]string{since, age, cell(r.Key), note}, "\t")
		}
		if i == 0 {
			fmt.Fprintln(w, header)
		}
		fmt.Fprintln(w, row)
	}
	return w.Flush()
}
