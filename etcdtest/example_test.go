package etcdtest_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// store stands for your own resource: a table, a file, a service.
type store struct {
	fence etcdlock.Fence
	value string
}

func (s *store) Write(token etcdlock.Token, value string) error {
	return s.fence.Do(token, func() error {
		s.value = value
		return nil
	})
}

// Prove that a resource refuses a stale holder, without waiting for a lease to run out.
func Example_staleHolder() {
	ctx, resource := context.Background(), new(store)
	cluster := must(etcdtest.Start()) // in a test: etcdtest.New(t)
	defer cluster.Close()
	locks := must(etcdlock.New(cluster.Client(), etcdlock.Config{}))
	defer locks.Close()

	old := must(locks.Acquire(ctx, "account/42"))
	cluster.ExpireLease(locks.Key("account/42"))
	rival := must(locks.Acquire(ctx, "account/42"))

	fmt.Println("rival's write:", resource.Write(rival.Token(), "new"))
	fmt.Println("old holder refused:", errors.Is(resource.Write(old.Token(), "stale"), etcdlock.ErrStale))
	fmt.Println("value:", resource.value)
	// Output:
	// rival's write: <nil>
	// old holder refused: true
	// value: new
}

// See a standby take over from a leader that has died, without waiting for a TTL.
func ExampleCluster_ExpireHolder() {
	ctx, cluster := context.Background(), must(etcdtest.Start())
	defer cluster.Close()
	leader := must(etcdlock.New(cluster.Client(), etcdlock.Config{Holder: "a"}))
	defer leader.Close()
	standby := must(etcdlock.New(cluster.Client(), etcdlock.Config{Holder: "b"}))
	defer standby.Close()

	old := must(leader.Acquire(ctx, "leader"))
	cluster.ExpireHolder("a")
	fmt.Println("leader:", must(standby.Acquire(ctx, "leader")).Grant().Holder)
	<-old.Context().Done()
	fmt.Println("a has lost the lock:", errors.Is(old.Err(), etcdlock.ErrLost))
	// Output:
	// leader: b
	// a has lost the lock: true
}

// A write whose caller has given up can still be applied.
func ExampleLink_HoldRequests() {
	cluster := must(etcdtest.Start())
	defer cluster.Close()
	link := cluster.Link()

	link.HoldRequests()
	ctx, giveUp := context.WithCancel(context.Background())
	go func() {
		link.WaitCaught(1)
		giveUp()
	}()
	_, err := link.Client().Put(ctx, "key", "late")
	fmt.Println("put:", err)
	fmt.Println("keys before Heal:", must(cluster.Client().Get(context.Background(), "key")).Count)
	link.Heal()
	fmt.Println("keys after Heal:", must(cluster.Client().Get(context.Background(), "key")).Count)
	// Output:
	// put: context canceled
	// keys before Heal: 0
	// keys after Heal: 1
}
