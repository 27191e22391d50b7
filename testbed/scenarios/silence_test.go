package scenarios

import (
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/credentials"
	"go.etcd.io/etcd/client/v3/namespace"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// A setup is one way in which a user's etcd client reaches etcd. A connection that the library dials itself has to go
// the same way.
type setup struct {
	name    string
	reach   reach
	cluster cluster.Config
	prepare func(*bed) clientv3.Config
	wrap    func(*clientv3.Client) // may be nil
}

func setups(t *testing.T) []setup {
	const space = "team/"
	var (
		one, ca = cluster.Config{Members: 1}, newAuthority(t)
		simple  = cluster.Config{Members: 1, Flags: []string{cheapLogins}}
		jwt     = cluster.Config{Members: 1, Flags: []string{cheapLogins, jwtFlag(t, "10m")}}
	)
	login := func(b *bed) clientv3.Config {
		b.enablePassword()
		return b.config()
	}
	certificate := func(b *bed) clientv3.Config {
		b.enableAuth()
		return b.config()
	}
	// This is how etcdctl and the command present a JWT that came from elsewhere.
	givenJWT := func(b *bed) clientv3.Config {
		b.enableAuth()
		issued, err := b.cluster.Client().Authenticate(b.ctx, user, password)
		b.must(err)
		bundle, cfg := credentials.NewPerRPCCredentialBundle(), b.config()
		bundle.UpdateAuthToken(issued.Token)
		cfg.DialOptions = []grpc.DialOption{grpc.WithPerRPCCredentials(bundle.PerRPCCredentials())}
		return cfg
	}
	proxy := func(flags ...string) func(*bed) clientv3.Config {
		return func(b *bed) clientv3.Config { return b.throughProxy(b.cluster.Endpoints(), flags...) }
	}
	wrapKeys := func(etcd *clientv3.Client) {
		etcd.KV, etcd.Watcher = namespace.NewKV(etcd.KV, space), namespace.NewWatcher(etcd.Watcher, space)
	}
	wrapAll := func(etcd *clientv3.Client) {
		wrapKeys(etcd)
		etcd.Lease = namespace.NewLease(etcd.Lease, space)
	}
	return []setup{
		{"three members", everyServer, cluster.Config{}, (*bed).config, nil},
		{"password", everyServer, simple, login, nil},
		{"JWT by login", currentServers, jwt, login, nil},
		{"JWT as given", currentServers, jwt, givenJWT, nil},
		{"TLS", currentServers, ca.withTLS(t, 1), (*bed).config, nil},
		{"client certificate", currentServers, ca.withClientCertificates(t, 1), certificate, nil},
		{"grpc-proxy", everyServer, one, proxy(), nil},
		{"grpc-proxy with a namespace", currentServers, one, proxy("--namespace=" + space), nil},
		{"namespace", newestServer, one, (*bed).config, wrapAll},
		{"namespace without the leases", newestServer, one, (*bed).config, wrapKeys},
	}
}

func TestLocksOutlastSilentConnections(t *testing.T) {
	t.Parallel()
	for _, s := range setups(t) {
		t.Run(s.name, func(t *testing.T) { on(t, s.reach, s.cluster, s.silence) })
	}
}

// silence runs two holders side by side: the connections of one stay healthy, and those of the other go silent for good.
func (s setup) silence(b *bed) {
	cfg := s.prepare(b)
	connect := func(cfg clientv3.Config) *clientv3.Client {
		etcd := b.connect(cfg)
		if s.wrap != nil {
			s.wrap(etcd)
		}
		return etcd
	}
	var w wire
	witness := connect(cfg)
	healthy := b.acquireMany(b.locksOn(connect(cfg), etcdlock.Config{}), "healthy", 10)
	silenced := b.acquireMany(b.locksOn(connect(w.attach(cfg)), etcdlock.Config{}), "silenced", 10)
	granted := silenced[0].ValidUntil()
	b.eventually("the locks are renewed", func() bool { return silenced[0].ValidUntil().After(granted) })
	w.silence()
	b.keep(pastTheLease, silenced...)
	b.wantRecords(witness, silenced...)
	b.wantRecords(witness, healthy...)

	// The watch is silent too, so only a renewal's reads can tell the holder.
	operator := b.locksOn(witness, etcdlock.Config{})
	deadline := silenced[0].ValidUntil()
	b.must(operator.Release(b.ctx, silenced[0].Grant()))
	notice := b.awaitLoss(silenced[0])
	b.report("Silent connections, "+s.name+": a forced release is noticed after", "%s", seconds(notice))
	if late := time.Since(deadline); late > 0 {
		b.Errorf("the holder was told %v after its deadline", late)
	}

	b.release(silenced[1:]...)
	b.release(healthy...)
	if left := list(b, operator); len(left) > 0 {
		b.Errorf("%d records are left, such as %v", len(left), left[0])
	}
}
