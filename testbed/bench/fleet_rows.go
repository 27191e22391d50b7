package main

import (
	"cmp"
	"fmt"
	"time"
)

const (
	plannedRate = 116 // ten million locks a day
	slowDisk    = 5 * time.Millisecond
)

// A scenario is a load, at most one fault, and what must hold.
type scenario struct {
	name          string
	title         string // in the chart, if it is drawn
	clients, rate int
	disk          time.Duration // added to each fdatasync
	role          bool          // everyone logs in, as a user who has a role
	detach        bool          // each call detaches its lock, and releases the grant
	steady        time.Duration // from the warm-up to the fault
	fault         setUp
	recovery      time.Duration // how long after the fault calls may take to be normal
	mutex         comparison
	ways          []way
	requires      []requirement
}

// A comparison says when Mutex goes through a scenario too.
type comparison int

const (
	notCompared comparison = iota
	compared               // unless the flags say otherwise
	judgedByMutex
)

// A fleetRow is one way through a scenario.
type fleetRow struct {
	*scenario
	way way
}

func (r fleetRow) id() string { return r.name + "-" + string(r.way) }

func (f *fleet) allRows() (rows []fleetRow) {
	const ms, s = time.Millisecond, time.Second
	noHarm := func(more ...requirement) []requirement {
		return append([]requirement{noLockLost, noCallFailed, noWriteFailed, noSlowWrite}, more...)
	}
	recovers := []requirement{noLockLost, normalInTime}
	scenarios := []scenario{
		{name: "crowd", clients: 1000, steady: 20 * s, mutex: compared, requires: noHarm(fewLeaseEnds)},
		{
			name: "pause3", title: "116 a second; etcd pauses for 3 s", steady: 6 * s,
			fault: pause(3 * s), recovery: 10 * s, mutex: compared, requires: recovers,
		},
		{
			name: "pause15", title: "116 a second; etcd pauses for 15 s", steady: 6 * s,
			fault: pause(15 * s), recovery: 20 * s, mutex: compared, requires: []requirement{normalInTime},
		},
		{
			name: "peak", title: "1,160 a second; etcd pauses for 3 s", rate: 10 * plannedRate, steady: 6 * s,
			fault: pause(3 * s), recovery: 25 * s, mutex: compared, requires: recovers,
		},
		{
			name: "death", title: "116 a second; a process with 10,000 locks is killed", steady: 6 * s,
			fault: death(10_000), mutex: compared, requires: noHarm(freeInTime),
		},
		{name: "burst", fault: burst(2000, 0), requires: noHarm(noneLeft)},
		{name: "role", role: true, fault: burst(10_000, defaultTTL+expirySlack), requires: noHarm(noneLeft)},
		{name: "restart", clients: 200 + bystanders, fault: restart(10, 50*ms), requires: noHarm()},
		{name: "refused", clients: 10, rate: 10, disk: 25 * ms, fault: refuse(200), requires: noHarm(noneLeft, noLeaseMade)},
		{
			name: "hot", clients: 10, rate: 10,
			fault: contend(200, 15*ms, 25*s), recovery: 50 * s, mutex: judgedByMutex, requires: noHarm(fairTurns),
		},
		{name: "detach", detach: true, steady: 40 * s, ways: []way{byAcquire}, requires: noHarm()},
	}
	for _, n := range f.detached {
		scenarios = append(scenarios, scenario{
			name: fmt.Sprint("expire", n), fault: expire(n), ways: []way{byAcquire}, requires: noHarm(noneLeft),
		})
	}
	for _, sc := range scenarios {
		sc.fillIn()
		for _, w := range sc.ways {
			rows = append(rows, fleetRow{&sc, w})
		}
	}
	return rows
}

func (s *scenario) fillIn() {
	s.clients, s.rate, s.disk = cmp.Or(s.clients, 100), cmp.Or(s.rate, plannedRate), cmp.Or(s.disk, slowDisk)
	s.steady, s.recovery = cmp.Or(s.steady, 2*time.Second), cmp.Or(s.recovery, 30*time.Second)
	if s.ways == nil {
		s.ways = []way{byAcquire, byDo}
	}
}
