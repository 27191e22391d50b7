package world

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/etcdlock/etcdlock/testbed/sim/model"
)

// A plan is what a seed fixes of a run, beside its faults.
type plan struct {
	seed       uint64
	ttl        time.Duration
	renewEvery time.Duration // or 0 for the default
	clusterID  uint64        // or 0 for the Clients to learn it
	latency    time.Duration
	crew       int           // how many workers run at once
	actors     int           // of each worker
	tick       time.Duration // between an actor's turns
	length     time.Duration // of the time under faults
	lateness   time.Duration // the longest that a write may wait in a buffer
	semaphore  bool          // DoAny is most of the work
	queues     bool          // the workers also wait their turn for two hot names
	lapse      bool          // the idle Clients stay open until their leases have lapsed
}

func newPlan(seed uint64) plan {
	rng := rand.New(rand.NewPCG(seed, 1))
	p := plan{
		seed:    seed,
		ttl:     pick[time.Duration](rng, 2, 2, 3, 5, 10, 10) * time.Second,
		latency: pick(rng, 200*time.Microsecond, time.Millisecond, 4*time.Millisecond, 15*time.Millisecond),
	}
	p.crew = pick(rng, 2, 2, 3)
	p.actors, p.tick = pick(rng, 1, 2, 3), p.ttl/pick[time.Duration](rng, 2, 4)
	p.length, p.lateness = 5*p.ttl, 2*p.ttl
	// Waiting for minutes costs a renewal every third of a TTL, so it is left to some of the longest TTLs.
	if p.ttl == 10*time.Second && rng.IntN(3) == 0 {
		p.lateness, p.lapse = 3*time.Minute, rng.IntN(10) == 0
	}
	p.semaphore = rng.IntN(4) == 0
	p.queues = !p.semaphore && rng.IntN(3) == 0
	p.renewEvery, p.clusterID = pick(rng, 0, 0, 0, p.ttl/5), pick[uint64](rng, 0, model.ClusterID)
	return p
}

func (p plan) renewalPeriod() time.Duration { return cmp.Or(p.renewEvery, p.ttl/10*3) }

func (p plan) String() string {
	return fmt.Sprintf("TTL %v, renewed every %v, latency up to %v, %d workers, writes up to %v late",
		p.ttl, p.renewalPeriod(), p.latency, p.crew, p.lateness)
}

func pick[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

func between(rng *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(rng.Int64N(int64(most-least)))
}
