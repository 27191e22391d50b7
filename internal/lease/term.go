package lease

import (
	"sync/atomic"
	"time"
)

// A Term is the time for which etcd has promised to keep a lease.
type Term struct {
	From time.Time     // read before sending the grant or renewal
	TTL  time.Duration // as etcd granted it, which may be more than was asked

	slept time.Duration // how long the machine had been suspended in all, by From
}

// Begin reads the clocks for a term whose request is about to be sent.
func Begin() Term { return Term{slept: slept(), From: time.Now()} }

// ValidUntil returns when the term's locks stop being valid. That is a tenth of the TTL early, to allow for clocks that
// run at different rates and timers that fire late. Go's monotonic clock stops while the machine is suspended, so any
// time spent suspended is subtracted.
func (t Term) ValidUntil() time.Time { return t.From.Add(t.TTL/10*9 - (slept() - t.slept)) }

// Over reports whether ValidUntil has come.
func (t Term) Over() bool { return t.age() >= t.TTL/10*9 }

func (t Term) age() time.Duration { return slept() - t.slept + time.Since(t.From) }

var longestSlept, sleptReadAt atomic.Int64

// slept is how long the machine has been suspended since it started. It is the difference between two clocks, which cannot
// be read at one instant. A reading can therefore be too small, but never too large, and small changes are noise.
//
// A reading costs two system calls, so it is cached until the wall clock shows another millisecond. The wall clock
// keeps running during a suspend, so the cache cannot hide one.
func slept() time.Duration {
	now := time.Now().UnixMilli()
	if sleptReadAt.Load() != now {
		if read := int64(suspended()); read >= longestSlept.Load()+int64(10*time.Millisecond) {
			longestSlept.Store(read)
		}
		sleptReadAt.Store(now)
	}
	return time.Duration(longestSlept.Load())
}
