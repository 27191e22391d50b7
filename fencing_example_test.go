package etcdlock_test

import (
	"fmt"

	"github.com/etcdlock/etcdlock"
)

func ExampleNewFence() {
	var saved etcdlock.Token // A service keeps this beside its data. examples/reindex uses a file.
	save := func(token etcdlock.Token) error {
		saved = token
		return nil
	}
	write := func() error { return nil }

	fence := etcdlock.NewFence(saved, save)
	fmt.Println(fence.Do(34, write))

	fence = etcdlock.NewFence(saved, save) // after a restart
	fmt.Println(fence.Do(33, write))
	// Output:
	// <nil>
	// etcdlock: stale fencing token 33: the resource has accepted 34, so the lock has a newer holder
}
