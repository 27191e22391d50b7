package main

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/timeflag"
)

// settings are what the command line says of etcd and of the library's Client.
type settings struct {
	command *cobra.Command
	args    []string
	etcd    *connect.Flags
	locks   etcdlock.Config
	ttl     timeflag.Value
	brief   bool           // the command only asks and answers, and so is under --command-timeout
	maxWait time.Duration  // the limit of -w, or zero
	began   time.Time      // when it began to connect
	conn    *connect.Conn  // during an action
	ignored *pflag.FlagSet // what a command takes with a warning, unless it has a flag of its own by that name
}

func newSettings(shared *pflag.FlagSet) *settings {
	s := &settings{etcd: connect.AddFlags(shared), ttl: timeflag.Value{Duration: 10 * time.Second}}
	shared.StringVar(&s.locks.Prefix, "prefix", "/etcdlock", "keep locks under `FOLDER` in etcd")
	shared.Func("cluster-id", "accept no other cluster than `ID`, as check or etcdctl prints it", s.setClusterID)

	// A script may give every command the same flags, and etcdctl's too, so these are not refused.
	s.ignored = pflag.NewFlagSet("", pflag.ContinueOnError)
	s.ignored.String("holder", "", "")
	s.ignored.Var(new(timeflag.Value), "ttl", "")
	s.ignored.String("write-out", "", "")
	s.ignored.Bool("debug", false, "")
	s.ignored.Bool("hex", false, "")
	s.ignored.VisitAll(func(flag *pflag.Flag) { flag.Hidden = true })
	shared.AddFlagSet(s.ignored)
	return s
}

var errClusterID = errors.New("want the ID that etcdlock check prints")

// setClusterID takes hexadecimal, as in etcd's log, and the longer decimal form of etcdctl's JSON.
func (s *settings) setClusterID(text string) (err error) {
	digits, hex := strings.CutPrefix(strings.ToLower(strings.TrimSpace(text)), "0x")
	base := 10
	if hex || len(digits) <= 16 {
		base = 16
	}
	if s.locks.ClusterID, err = strconv.ParseUint(digits, base, 64); err != nil || s.locks.ClusterID == 0 {
		return errClusterID
	}
	return nil
}

// load checks the flags, and completes them from the environment.
func (s *settings) load() error {
	flags := s.command.Flags()
	for _, name := range []string{"prefix", "holder"} {
		if err := connect.CheckValue(flags.Lookup(name), false); err != nil {
			return err
		}
	}
	if s.locks.TTL = s.ttl.Duration; s.locks.TTL < 2*time.Second || s.locks.TTL%time.Second != 0 {
		return usage("--ttl is %v; want whole seconds, at least 2", s.locks.TTL)
	}
	if err := s.etcd.Load(s.args); err != nil {
		return err
	}
	var unused []string
	flags.Visit(func(flag *pflag.Flag) {
		if json := flags.Lookup("json"); json != nil && flag.Name == "write-out" && flag.Value.String() == "json" {
			_ = json.Value.Set("true")
		} else if flag == s.ignored.Lookup(flag.Name) || flag.Name == "command-timeout" && !s.brief {
			unused = append(unused, "--"+flag.Name)
		}
	})
	if len(unused) > 0 {
		say("%s ignores %s; see %s --help", s.command.Name(), strings.Join(unused, ", "), s.command.CommandPath())
	}
	// Status and list first see whether the answer is empty.
	if command := s.command.Name(); len(s.args) > 0 && command != "status" && command != "list" {
		if slip := s.keyForName(s.args[0]); slip != nil {
			say("%v", slip)
		}
	}
	return nil
}

// folder is what every key of the library's begins with.
func (s *settings) folder() string { return strings.TrimRight(s.locks.Prefix, "/") + "/" }

// keyForName explains a lock's key, as --long and etcdctl show it, that was given in place of its name. Such a name is
// valid, but it is that of another lock.
func (s *settings) keyForName(name string) error {
	rest, inFolder := strings.CutPrefix(name, s.folder())
	shard, meant, _ := strings.Cut(rest, "/")
	if !inFolder || len(shard) != 2 || strings.Trim(shard, "0123456789") != "" || meant == "" {
		return nil
	}
	return usage("%q is a key in etcd; the name of that lock is %q", name, meant)
}
