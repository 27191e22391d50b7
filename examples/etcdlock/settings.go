package main

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/supervise"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/timeflag"
)

// settings are the flags that every command has.
type settings struct {
	flags          *pflag.FlagSet
	args           []string
	etcd           *connect.Flags
	prefix, holder string
	ttl            timeflag.Value
	clusterID      uint64
	conn           *connect.Conn // during an action
}

func newSettings(flags *pflag.FlagSet) *settings {
	s := &settings{flags: flags, etcd: connect.AddFlags(flags), ttl: timeflag.Value{Duration: 10 * time.Second}}
	flags.StringVar(&s.prefix, "prefix", "/etcdlock", "keep locks under `PREFIX` in etcd")
	flags.StringVar(&s.holder, "holder", "", "the `IDENTITY` in the lock's record (run's default is hostname:pid)")
	flags.Var(&s.ttl, "ttl", "the lease of a new lock, in whole seconds from 2")
	flags.Func("cluster-id", "accept no other cluster than `ID`, as check or etcdctl prints it", s.setClusterID)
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
	if s.clusterID, err = strconv.ParseUint(digits, base, 64); err != nil || s.clusterID == 0 {
		return errClusterID
	}
	return nil
}

// load checks the flags, and completes them from the environment.
func (s *settings) load() error {
	for _, name := range []string{"prefix", "holder"} {
		if err := connect.CheckValue(s.flags.Lookup(name), false); err != nil {
			return err
		}
	}
	if s.ttl.Duration < 2*time.Second || s.ttl.Duration%time.Second != 0 {
		return usage("--ttl is %v; want whole seconds, at least 2", s.ttl.Duration)
	}
	return s.etcd.Load(s.args)
}

// complete adds the flags to a command's own Config.
func (s *settings) complete(cfg etcdlock.Config) etcdlock.Config {
	cfg.Prefix, cfg.Holder, cfg.TTL, cfg.ClusterID = s.prefix, s.holder, s.ttl.Duration, s.clusterID
	return cfg
}

// action is a command's work. A shutdown signal ends its context, but not the connection, so that a lock can still be
// released.
type action func(context.Context, *etcdlock.Client) error

// withClient connects, and calls use.
func (s *settings) withClient(cfg etcdlock.Config, use action) error { return s.connect(cfg, 0, use) }

// briefly is withClient for a command that only asks and answers, and so is under --command-timeout.
func (s *settings) briefly(use action) error {
	return s.connect(etcdlock.Config{}, s.etcd.CommandTimeout.Duration, use)
}

func (s *settings) connect(cfg etcdlock.Config, timeout time.Duration, use action) (err error) {
	if err := s.load(); err != nil {
		return err
	}
	shutdown := supervise.ShutdownContext()
	wait := cmp.Or(s.etcd.DialTimeout.Duration, timeout)
	start, cancel := within(shutdown, wait)
	defer cancel()
	endpoints, err := s.etcd.Endpoints(start)
	if err != nil {
		return cmp.Or(context.Cause(shutdown), err)
	}
	conn, err := s.etcd.Dial(start, endpoints)
	if err != nil {
		return cmp.Or(context.Cause(shutdown), err)
	}
	s.conn = conn
	client, err := etcdlock.New(conn.Client, s.complete(cfg))
	if err != nil {
		return err
	}
	if wait > 0 {
		err = awaitEtcd(start, client)
	}
	if err == nil {
		ctx, cancel := within(shutdown, timeout)
		defer cancel()
		err = use(ctx, client)
	}
	client.Close()
	if errors.Is(err, context.Canceled) && shutdown.Err() != nil {
		return context.Cause(shutdown)
	}
	return conn.Explain(err)
}

// within is context.WithTimeout, but takes 0 for no timeout.
func within(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, timeout)
}

// awaitEtcd reads until a quorum answers or ctx ends. Any answer will do: the command will meet a refusal itself.
func awaitEtcd(ctx context.Context, client *etcdlock.Client) error {
	for {
		switch _, err := client.Inspect(ctx, "etcdlock-probe"); {
		case ctx.Err() != nil && errors.Is(err, ctx.Err()):
			return err
		case !errors.Is(err, etcdlock.ErrUnavailable):
			return nil
		}
	}
}
