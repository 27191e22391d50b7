package workload

import (
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// A pause is the time between a read and its write.
type pause struct {
	length time.Duration
	cut    <-chan struct{} // if not nil, ends it early
}

// update reads, pauses and writes back, and calls sample all through the pause. Under several grants it is also a
// transfer, from the first account to the last. It writes even when the lock is known to be lost: a pause could come
// just after any check, so that is the case which the fence must stand.
func (a *actor) update(p pause, sample func(), grants ...history.Grant) {
	const sampleEvery = 50 * time.Millisecond
	values, ok, err := a.resource.Read(grants)
	if !a.fine(err) || !ok {
		return
	}
	end := time.Now().Add(p.length)
	for sample(); time.Now().Before(end); sample() {
		select {
		case <-time.After(min(sampleEvery, time.Until(end))):
		case <-p.cut:
			end = time.Now()
		}
	}
	id, amount := a.newID(), 1+a.rng.Int64N(1000)
	values[0].Balance -= amount
	values[len(values)-1].Balance += amount
	if ok, err = a.resource.Write(grants, id, values); a.fine(err) && ok {
		for _, g := range grants {
			a.log.Add(history.Event{Kind: history.Acked, ID: id, Grant: g})
		}
	}
}

// pause is mostly short. A few need renewals, and those fill over half of the time that locks are held, at any TTL.
func (a *actor) pause() pause {
	if between(a.rng, 0, a.cfg.TTL) < 150*time.Millisecond {
		return pause{length: between(a.rng, a.cfg.TTL*2/5, a.cfg.TTL*7/5)}
	}
	return pause{length: between(a.rng, 5*time.Millisecond, 150*time.Millisecond)}
}
