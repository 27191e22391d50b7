package recipes

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// A crew is some workers, and the work that they are doing on six partitions.
type crew struct {
	t       *testing.T
	cluster *etcdtest.Cluster

	mu      sync.Mutex
	working map[etcdlock.Grant]bool
	dead    string // this worker's work may overlap its successor's, until it hears of the loss
}

func (c *crew) join(self string) (leave func(), result <-chan error) {
	locks, err := etcdlock.New(c.cluster.Client(), etcdlock.Config{Holder: self, TTL: time.Minute})
	must(c.t, err)
	c.t.Cleanup(func() { locks.Close() })
	ctx, leave := context.WithCancel(c.t.Context())
	return leave, background(c.t, func(context.Context) error {
		return share(ctx, locks, self, []string{"p/0", "p/1", "p/2", "p/3", "p/4", "p/5"}, 20*time.Millisecond, func(name string) workFunc {
			return func(ctx context.Context, token etcdlock.Token) error {
				defer c.begin(etcdlock.Grant{Name: name, Holder: self, Token: token})()
				<-ctx.Done()
				return ctx.Err()
			}
		})
	})
}

func (c *crew) begin(g etcdlock.Grant) (end func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for other := range c.working {
		if other.Name == g.Name && other.Holder != c.dead && g.Holder != c.dead {
			c.t.Errorf("%v began beside %v", g, other)
		}
	}
	c.working[g] = true
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.working, g)
	}
}

func (c *crew) kill(worker string) {
	c.mu.Lock()
	c.dead = worker
	c.mu.Unlock()
	c.cluster.ExpireHolder(worker)
}

func (c *crew) settles(want map[string]int) {
	c.t.Helper()
	eventually(c.t, fmt.Sprint("the shares are ", want), func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		shares := map[string]int{}
		for g := range c.working {
			shares[g.Holder]++
		}
		return maps.Equal(shares, want)
	})
}

func TestPartitionsRebalanceWhenAWorkerJoinsLeavesOrDies(t *testing.T) {
	t.Parallel()
	c := &crew{t: t, cluster: etcdtest.New(t), working: map[etcdlock.Grant]bool{}}
	leaveA, a := c.join("a")
	c.settles(map[string]int{"a": 6})
	_, b := c.join("b")
	c.settles(map[string]int{"a": 3, "b": 3})
	c.join("c")
	c.settles(map[string]int{"a": 2, "b": 2, "c": 2})

	leaveA()
	isError(t, receive(t, a), context.Canceled)
	c.settles(map[string]int{"b": 3, "c": 3})
	c.kill("b")
	isError(t, receive(t, b), etcdlock.ErrLost)
	c.settles(map[string]int{"c": 6})
}

func TestAWorkerThatLosesAPartitionQuitsAndFreesTheRest(t *testing.T) {
	t.Parallel()
	c := &crew{t: t, cluster: etcdtest.New(t), working: map[etcdlock.Grant]bool{}}
	_, a := c.join("a")
	c.settles(map[string]int{"a": 6})
	c.cluster.ExpireLease(fmt.Sprintf("/etcdlock/%02d/p/0", etcdlock.Shard("p/0")))
	isError(t, receive(t, a), etcdlock.ErrLost)
	c.join("b")
	c.settles(map[string]int{"b": 6})
}
