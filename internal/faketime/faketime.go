// Package faketime runs tests on fake time.
package faketime

import (
	"runtime"
	"testing"
	"testing/synctest"
)

// Test is [synctest.Test] on one thread, so it is not for parallel tests. In Go 1.26 the timers of a bubble share one
// context of the race detector, which crashes if two threads fire timers at once (https://go.dev/issue/78156).
func Test(t *testing.T, f func(*testing.T)) {
	t.Helper()
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	synctest.Test(t, f)
}
