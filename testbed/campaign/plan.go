package main

import (
	"fmt"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/check"
	"github.com/etcdlock/etcdlock/testbed/campaign/defect"
	"github.com/etcdlock/etcdlock/testbed/campaign/schedule"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

type profile struct {
	name  string
	ttl   time.Duration
	lanes []schedule.Lane
}

var (
	defaults  = profile{"defaults", 10 * time.Second, schedule.Mixed(0)}
	jepsen    = profile{"jepsen", 2 * time.Second, schedule.Mixed(5 * time.Second)}
	provoking = profile{"provoking", 2 * time.Second, schedule.Provoking()}
)

// A plan is one run.
type plan struct {
	seed      int
	version   cluster.Version
	profile   profile
	length    time.Duration
	passwords bool

	unfenced  bool
	defect    defect.Defect
	mustBreak []check.Rule // if any, the run is there to show that each of these can fail
}

func (p plan) String() string {
	s := fmt.Sprintf("seed-%d-%s-%s", p.seed, p.version, p.profile.name)
	if p.passwords {
		s += "-passwords"
	}
	switch {
	case p.unfenced:
		return s + "-no-fence"
	case p.defect != defect.None:
		return s + "-" + string(p.defect)
	}
	return s
}

// canFailPlans returns runs that differ in one thing each from a first one, which must pass.
func canFailPlans(seed int, version cluster.Version, length time.Duration) []plan {
	sound := plan{seed: seed, version: version, profile: provoking, length: length}
	unfenced := sound
	unfenced.unfenced, unfenced.mustBreak = true, []check.Rule{check.Updates, check.Bank}
	plans := []plan{sound, unfenced}
	for _, d := range defect.Common() {
		p := sound
		p.defect, p.mustBreak = d, []check.Rule{d.Breaks()}
		plans = append(plans, p)
	}
	return plans
}
