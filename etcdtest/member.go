package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/internal/link"
)

// member is one etcd server. It must know its addresses before it starts and keep them across a restart, yet embed
// opens its own listeners, and another process can take a port that we pick and let go. So the addresses belong to two
// proxies that stay open for the cluster's life, and the server listens behind them on any free ports.
type member struct {
	index       int
	dir         string
	configure   []func(*embed.Config)
	clientFront *link.Proxy
	peerFront   *link.Proxy
	secure      atomic.Bool

	etcd    *embed.Etcd       // nil while stopped
	started chan *grpc.Server // receives once, when etcd begins to serve clients
	rpc     *grpc.Server      // what it received
}

func newMember(index int, dir string, configure []func(*embed.Config)) (m *member, err error) {
	m = &member{index: index, configure: configure}
	m.dir = filepath.Join(dir, m.name())
	if m.clientFront, err = link.NewProxy(); err != nil {
		return nil, err
	}
	if m.peerFront, err = link.NewProxy(); err != nil {
		m.clientFront.Close()
		return nil, err
	}
	return m, nil
}

func (m *member) name() string { return fmt.Sprintf("member-%d", m.index) }

func (m *member) clientScheme() string {
	if m.secure.Load() {
		return "https"
	}
	return "http"
}

func (m *member) clientURL(addr string) string { return m.clientScheme() + "://" + addr }

func (m *member) config(all []*member) *embed.Config {
	cfg := embed.NewConfig()
	cfg.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	cfg.UnsafeNoFsync = true
	if len(all) == 1 {
		// Even alone, a member waits out an election timeout. With others, a short one would unseat healthy leaders.
		cfg.TickMs, cfg.ElectionMs = 10, 50
	}
	for _, configure := range m.configure {
		if configure != nil {
			configure(cfg)
		}
	}
	m.secure.Store(!cfg.ClientTLSInfo.Empty() || cfg.ClientAutoTLS)

	peers := make([]string, len(all))
	for i, peer := range all {
		peers[i] = peer.name() + "=http://" + peer.peerFront.Addr()
	}
	cfg.Name, cfg.Dir = m.name(), m.dir
	cfg.InitialCluster = strings.Join(peers, ",")
	cfg.ListenPeerUrls = []url.URL{{Scheme: "http", Host: link.AnyLoopbackPort}}
	cfg.AdvertisePeerUrls = []url.URL{{Scheme: "http", Host: m.peerFront.Addr()}}
	cfg.ListenClientUrls = []url.URL{{Scheme: m.clientScheme(), Host: link.AnyLoopbackPort}}
	cfg.AdvertiseClientUrls = []url.URL{{Scheme: m.clientScheme(), Host: m.clientFront.Addr()}}
	cfg.ListenClientHttpUrls = nil
	cfg.EnableGRPCGateway = false // it would dial port 0
	return cfg
}

func (m *member) start(all []*member) error {
	cfg := m.config(all)
	started, register := make(chan *grpc.Server, 1), cfg.ServiceRegister
	cfg.ServiceRegister = func(s *grpc.Server) {
		if register != nil {
			register(s)
		}
		started <- s
	}
	cfg.GRPCAdditionalServerOptions = append(cfg.GRPCAdditionalServerOptions, grpc.WaitForHandlers(true))
	etcd, err := embed.StartEtcd(cfg)
	if err != nil {
		return fmt.Errorf("member %d: %w", m.index, err)
	}
	m.etcd, m.started = etcd, started
	m.peerFront.Retarget(etcd.Peers[0].Addr().String())
	m.clientFront.Retarget(etcd.Clients[0].Addr().String())
	return nil
}

func (m *member) awaitServing(ctx context.Context) (err error) {
	if m.rpc != nil {
		return nil
	}
	select {
	case m.rpc = <-m.started:
		return nil
	case err = <-m.etcd.Err():
	case <-m.etcd.Server.StopNotify():
		err = errors.New("it stopped")
	case <-ctx.Done():
		err = ctx.Err()
	}
	return fmt.Errorf("member %d does not serve: %w", m.index, err)
}

func (m *member) stop() error {
	if m.etcd == nil {
		return nil
	}
	etcd, rpc := m.etcd, m.rpc
	m.etcd, m.rpc = nil, nil
	m.clientFront.Retarget("")
	m.peerFront.Retarget("")

	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		// Close alone would hand the leadership over, and would hang on a member that never found a quorum. HardStop
		// does neither, but closes the backend, so the request handlers must have returned by then.
		if rpc != nil {
			rpc.Stop()
		}
		etcd.Server.HardStop()
		etcd.Close()
	}()
	select {
	case <-stopped:
		return nil
	case <-time.After(patience):
		return fmt.Errorf("member %d did not stop within %v", m.index, patience)
	}
}

func (m *member) close() error {
	err := m.stop()
	m.clientFront.Close()
	m.peerFront.Close()
	return err
}
