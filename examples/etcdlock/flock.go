package main

import (
	"cmp"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// flockOptions are the long options of flock(1), and flockSynonyms are our names for some of them.
var (
	flockOptions = []string{"shared", "exclusive", "unlock", "nonblocking", "nb", "timeout", "wait", "conflict-exit-code",
		"close", "no-fork", "fcntl", "verbose", "help", "version"}
	flockSynonyms = map[string]string{"nb": "nonblock", "nonblocking": "nonblock", "timeout": "wait"}
)

// flockOnly are its flags that have no meaning here, with what to do instead.
var flockOnly = []struct{ name, short, advice string }{
	{"shared", "s", "every lock is exclusive; drop the flag, and readers take turns too"},
	{"unlock", "u", "run releases by itself; after acquire, use etcdlock release"},
	{"close", "o", "the job inherits no descriptor of the lock, so drop the flag; use setsid for a child that must stay"},
	{"no-fork", "F", "etcdlock has to stay, to renew the lock; drop the flag, as signals are forwarded to the job"},
	{"fcntl", "", "the lock is in etcd, not in a file; drop the flag"},
	{"command", "c", "it goes after the name, as in run NAME -c SCRIPT"},
}

// flockName lets an option be cut short, as getopt_long(3) does, to any beginning that no other option of flock's has.
func flockName(_ *pflag.FlagSet, name string) pflag.NormalizedName {
	matches := slices.DeleteFunc(slices.Clone(flockOptions), func(option string) bool { return !strings.HasPrefix(option, name) })
	if len(matches) == 1 {
		name = matches[0]
	}
	return pflag.NormalizedName(cmp.Or(flockSynonyms[name], name))
}

func addFlockFlags(flags *pflag.FlagSet) {
	flags.SetNormalizeFunc(flockName)
	hide := func(name, short string) {
		flags.BoolP(name, short, false, "")
		flags.Lookup(name).Hidden = true
	}
	hide("exclusive", "x") // as every lock is
	hide("exclusive-too", "e")
	for _, flag := range flockOnly {
		hide(flag.name, flag.short)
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
