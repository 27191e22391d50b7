package connect

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/spf13/pflag"
)

// The command's own tests cover the other flags. These two take too long to show from outside.
func TestKeepaliveSettingsReachTheEtcdClient(t *testing.T) {
	for _, test := range []struct {
		variable, flag string
		every, timeout time.Duration
	}{
		{"", "--endpoints=a:1", 10 * time.Second, 5 * time.Second},
		{"1m", "--keepalive-timeout=7", time.Minute, 7 * time.Second},
	} {
		set := pflag.NewFlagSet("", pflag.ContinueOnError)
		f := AddFlags(set)
		for _, flag := range f.all() {
			t.Setenv(variable(flag), "")
		}
		t.Setenv("ETCDCTL_KEEPALIVE_TIME", test.variable)
		if err := errors.Join(set.Parse([]string{test.flag}), f.Load(nil)); err != nil {
			t.Fatal(err)
		}
		config, err := f.config()
		if err != nil || config.DialKeepAliveTime != test.every || config.DialKeepAliveTimeout != test.timeout {
			t.Errorf("%+v gave %+v, %v", test, config, err)
		}
	}
}

func TestOnlyASocketsPathIsTakenWhole(t *testing.T) {
	for entry, want := range map[string][]string{
		"unix1:2379 unix2:2379": {"unix1:2379", "unix2:2379"},
		"unix:///a b@c":         {"unix:///a b@c"},
		"unixs:///a b@c":        {"unixs:///a b@c"},
		"unixops:secret@etcd:1": nil,
	} {
		f := AddFlags(pflag.NewFlagSet("", pflag.ContinueOnError))
		f.endpoints = []string{entry}
		if err := f.loadEndpoints(); (err != nil) != (want == nil) || err == nil && !slices.Equal(f.endpoints, want) {
			t.Errorf("%q gave %q, %v; want %q", entry, f.endpoints, err, want)
		}
	}
}
