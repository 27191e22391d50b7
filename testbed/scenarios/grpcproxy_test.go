package scenarios

import (
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

func (b *bed) throughProxy() clientv3.Config {
	b.Helper()
	url, err := b.cluster.StartGRPCProxy(b.ctx)
	b.must(err)
	cfg := b.cluster.ClientConfig()
	cfg.Endpoints = []string{url}
	return cfg
}

func TestGRPCProxyAPI(t *testing.T) {
	onEachVersion(t, cluster.Config{}, func(b *bed) {
		cfg := b.throughProxy()
		useWholeAPI(b, cfg)
		useManyCallers(b, cfg)
	})
}

func TestGRPCProxyHold(t *testing.T) {
	onEachVersion(t, cluster.Config{}, func(b *bed) {
		cfg := b.throughProxy()
		var mu sync.Mutex
		seen := map[string]int{}
		mk := func(tag string) *etcdlock.Client {
			return b.locksOn(b.connect(cfg), etcdlock.Config{OnEvent: func(e etcdlock.Event) {
				mu.Lock()
				defer mu.Unlock()
				k := tag + " " + string(e.Kind)
				if e.Kind == etcdlock.EventRenewalFailed {
					k += e.Err.Error()
				}
				seen[k]++
			}})
		}
		one := b.acquire(mk("one"), "one")
		b.acquireMany(mk("many"), "many", 50)
		time.Sleep(25 * time.Second)
		mu.Lock()
		b.Log(seen)
		mu.Unlock()
		_, err := one.Detach()
		b.must(err)
		began := time.Now()
		b.acquire(b.locks(), "one")
		b.Log("free after", time.Since(began))
	})
}
