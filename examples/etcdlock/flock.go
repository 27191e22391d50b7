package main

import (
	"cmp"

	"github.com/spf13/pflag"
)

// flockSynonyms are flock(1)'s other names for flags that we have.
var flockSynonyms = map[string]string{"nb": "nonblock", "nonblocking": "nonblock", "timeout": "wait"}

// flockOnly are its flags that have no meaning here, with what to do instead.
var flockOnly = []struct{ name, short, advice string }{
	{"shared", "s", "every lock is exclusive; drop the flag, and readers take turns too"},
	{"unlock", "u", "run releases by itself; after acquire, use etcdlock release"},
	{"close", "o", "the job inherits no descriptor of the lock, so drop the flag; use setsid for a child that must stay"},
	{"no-fork", "F", "etcdlock has to stay, to renew the lock; drop the flag, as signals are forwarded to the job"},
	{"fcntl", "", "the lock is in etcd, not in a file; drop the flag"},
	{"command", "c", "it goes after the name, as in run NAME -c SCRIPT"},
}

func addFlockFlags(flags *pflag.FlagSet) {
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(cmp.Or(flockSynonyms[name], name))
	})
	flags.BoolP("exclusive", "x", false, "take an exclusive lock, as is always done (also -e)")
	flags.BoolP("e", "e", false, "")
	flags.Lookup("e").Hidden = true
	for _, flag := range flockOnly {
		flags.BoolP(flag.name, flag.short, false, "")
		flags.Lookup(flag.name).Hidden = true
	}
}

func refuseFlockFlags(flags *pflag.FlagSet) error {
	for _, flag := range flockOnly {
		if flags.Changed(flag.name) {
			return usage("cannot use flock's --%s here: %s", flag.name, flag.advice)
		}
	}
	return nil
}
