package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/etcdlock/etcdlock"
)

func watchCommand(s *settings, flags *pflag.FlagSet) runner {
	asJSON := flags.Bool("json", false, "print a JSON object on each line")
	return func(args []string) error {
		name := args[0]
		return s.withClient(func(ctx context.Context, client *etcdlock.Client) error {
			// The next write may be days away, and "watch NAME | grep -m1 free" would not end until then.
			ctx, cancel := context.WithCancelCause(ctx)
			defer cancel(nil)
			go func() {
				if awaitNoReader() {
					cancel(syscall.EPIPE)
				}
			}()
			var shown *etcdlock.Grant
			away := false
			for grant, err := range client.Observe(ctx, name) {
				// An outage at the start is more likely a wrong endpoint, and ends this command as it does the others.
				if errors.Is(err, etcdlock.ErrUnavailable) && shown != nil && ctx.Err() == nil {
					say("%v; still watching", err)
					away = true
					continue
				}
				if err != nil {
					return cmp.Or(context.Cause(ctx), err)
				}
				if away {
					say("etcd is back")
				}
				if shown == nil || grant != *shown {
					if err := printChange(stateOf(name, grant), *asJSON); err != nil {
						return err
					}
				}
				shown, away = &grant, false
			}
			return context.Cause(ctx)
		})
	}
}

func printChange(s state, asJSON bool) error {
	if asJSON {
		return printJSON(s)
	}
	is := "free"
	if s.Held {
		is = fmt.Sprintf("held by %s with token %d", cell(*s.Holder), s.Token)
	}
	_, err := fmt.Println(time.Now().Format(time.RFC3339), cell(s.Name), "is", is)
	return err
}
