package etcdlock

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"time"
)

// Config sets up a [Client]. Zero values mean the defaults.
type Config struct {
	// Prefix is where the records live in etcd: "/etcdlock" by default. A trailing slash makes no difference.
	// Clients exclude each other only if they share a prefix.
	Prefix string
	// Holder identifies this Client to callers that find a lock held: "hostname:pid" by default. It need not be unique.
	Holder string
	// TTL is how long a dead holder keeps its locks: whole seconds, at least 2, and 10 s by default.
	TTL time.Duration
	// RenewEvery is the time between renewals: from 1 ms to a third of TTL, and 3/10 of TTL by default. If 3/10 of a lock's
	// own TTL is shorter than RenewEvery, as it can be with [WithTTL], that lock is renewed at the shorter interval.
	RenewEvery time.Duration
	// ClusterID, if set, is the ID of the only etcd cluster whose answers the Client accepts. `etcdlock check` prints the ID.
	// If it is 0, the Client finds the right cluster by itself, and keeps using that cluster after a restore changes its ID.
	ClusterID uint64
	// OnEvent, if set, gets each [Event] in order, one at a time, until the Client is closed. Only [Client.Close] waits
	// for OnEvent, so a slow OnEvent never causes a lock to be lost. A panic in OnEvent ends the process.
	OnEvent func(Event)
}

// resolve fills in the defaults and checks the result.
func (cfg Config) resolve() (Config, error) {
	cfg.Prefix = cmp.Or(cfg.Prefix, "/etcdlock")
	if err := checkText("Prefix", cfg.Prefix, maxNameBytes); err != nil {
		return Config{}, err
	}
	cfg.Prefix = strings.TrimRight(cfg.Prefix, "/")

	if cfg.Holder == "" {
		host, _ := os.Hostname() // The holder only informs people, so a missing name is no reason to fail.
		cfg.Holder = fmt.Sprintf("%s:%d", cmp.Or(host, "unknown"), os.Getpid())
	}
	if err := checkHolder(cfg.Holder); err != nil {
		return Config{}, err
	}

	cfg.TTL = cmp.Or(cfg.TTL, 10*time.Second)
	if err := checkTTL("TTL", cfg.TTL); err != nil {
		return Config{}, err
	}
	cfg.RenewEvery = cmp.Or(cfg.RenewEvery, cfg.TTL/10*3)
	if cfg.RenewEvery < time.Millisecond || cfg.RenewEvery > cfg.TTL/3 {
		return Config{}, invalid(fmt.Sprintf("RenewEvery is %v; want from 1ms to a third of the TTL, %v",
			cfg.RenewEvery, cfg.TTL/3))
	}
	return cfg, nil
}
