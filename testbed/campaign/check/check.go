// Package check judges the history of a campaign. It does no I/O but to draw a failure.
package check

import (
	"fmt"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// A Rule is one of the things that a run must show.
type Rule string

// The rules. ../README.md gives each in full.
const (
	Linearizable Rule = "linearizable" // the calls' results fit one order, with etcd's own history
	Removals     Rule = "removals"     // a record goes only by its own release, the campaign, or etcd ending its lease
	Tokens       Rule = "tokens"       // tokens grow per name
	Updates      Rule = "updates"      // no acknowledged update is lost
	Beliefs      Rule = "beliefs"      // a holder claims no more than etcd promised, and each overlap is explained
	Orphans      Rule = "orphans"      // a record that nobody wants goes soon, or its lease is let go
	Exclusive    Rule = "exclusive"    // renewing a grant keeps no other lock alive
	Bank         Rule = "bank"         // transfers never change the total
	Sets         Rule = "sets"         // DoAll takes all its names or none, and DoAny never two
	Observe      Rule = "observe"      // Observe shows real states, in order, and catches up
	MaxWait      Rule = "max-wait"     // a wait ends when it is due
	MinHold      Rule = "min-hold"     // a name stays taken for as long as was asked
	Notes        Rule = "notes"        // a record shows its own note, or none
	API          Rule = "api"          // errors and Stats are as documented, and no goroutine outlives Close
	Recovery     Rule = "recovery"     // after healing work resumes, and then etcd empties
	Progress     Rule = "progress"     // the run did enough, and was checked in full, for a pass to mean something

	// These apply only with Config.Exact.
	Notice Rule = "notice" // a holder is told that its record has gone
	Kept   Rule = "kept"   // a healthy holder keeps its lock
	Guest  Rule = "guest"  // a worker lets no lease end without a reason
	Turn   Rule = "turn"   // the longest waiter goes next, and a runner-up keeps no free name idle for long
)

// A Failure is one breach of a Rule.
type Failure struct {
	Rule   Rule
	Detail string
}

// Counts are what a run did.
type Counts struct {
	Grants, Refusals, Renewals, Releases int
	Batches                              int // transactions that served several locks
	Sharings                             int // pairs of locks that were held on one lease
	Transfers, Observed, Notes           int
	WaitsRunOut, MinHolds                int // calls that WithMaxWait ended; records that WithMinHold moved
	Detached, Reuses                     int // grants; those whose lease had carried another
	Turns, Outwaited                     int // calls that were the longest waiter for a while; grants that waited out a stale hint
	Strays                               int // records whose acquire returned no lock
	Acked, Lost                          int // updates
	StaleReads, StaleWrites              int // refused by the fence
	EarlyEnds                            int // records whose lease etcd ended before its promise ran out

	OverlapsRemoved, OverlapsEarlyEnd, OverlapsUnexplained int
}

// Add adds o to c.
func (c *Counts) Add(o Counts) {
	c.Grants += o.Grants
	c.Refusals += o.Refusals
	c.Renewals += o.Renewals
	c.Releases += o.Releases
	c.Batches += o.Batches
	c.Sharings += o.Sharings
	c.Transfers += o.Transfers
	c.Observed += o.Observed
	c.Notes += o.Notes
	c.WaitsRunOut += o.WaitsRunOut
	c.MinHolds += o.MinHolds
	c.Detached += o.Detached
	c.Reuses += o.Reuses
	c.Turns += o.Turns
	c.Outwaited += o.Outwaited
	c.Strays += o.Strays
	c.Acked += o.Acked
	c.Lost += o.Lost
	c.StaleReads += o.StaleReads
	c.StaleWrites += o.StaleWrites
	c.EarlyEnds += o.EarlyEnds
	c.OverlapsRemoved += o.OverlapsRemoved
	c.OverlapsEarlyEnd += o.OverlapsEarlyEnd
	c.OverlapsUnexplained += o.OverlapsUnexplained
}

// A Report is the verdict on a run, which passed if there are no Failures.
type Report struct {
	Counts
	Failures []Failure
}

// Failf adds a Failure.
func (r *Report) Failf(rule Rule, format string, args ...any) {
	r.Failures = append(r.Failures, Failure{rule, fmt.Sprintf(format, args...)})
}

// Config is what the checks need beside the history.
type Config struct {
	TTL        time.Duration // the workers' Config.TTL
	MinUpdates int           // fewer acknowledged updates fail the run
	Timeout    time.Duration // for the linearizability of one name; running out fails the run
	PictureDir string        // where a name that is not linearizable is drawn, if anywhere
	// Exact is set if time is fake, and the history has each Loss, Hint and Hazard.
	Exact bool
	// RenewEvery is the workers' Config.RenewEvery, or 0 for the default.
	RenewEvery time.Duration
}

// Run applies every rule that a history can decide, which is all but Recovery. The events are in order of time.
func Run(events []history.Event, cfg Config) Report {
	var r Report
	f := gather(events, cfg)
	checkRemovals(f, &r)
	checkLinearizable(f, cfg, &r)
	checkTokens(f, &r)
	checkUpdates(f, &r)
	checkBeliefs(f, &r)
	checkOrphans(f, &r)
	checkExclusive(f, &r)
	checkBank(f, &r)
	checkSets(f, &r)
	checkObserve(f, &r)
	checkMaxWait(f, &r)
	checkMinHold(f, &r)
	checkNotes(f, &r)
	if cfg.Exact {
		checkExact(f, &r)
	}
	for _, e := range f.byKind[history.Bug] {
		r.Failf(API, "%s at %v: %s", e.Process, e.At, e.Detail)
	}
	checkProgress(f, cfg, &r)
	return r
}

func checkProgress(f *facts, cfg Config, r *Report) {
	succeeded := map[history.Op]int{}
	for _, c := range f.calls {
		switch c.ret.Outcome {
		case history.OK:
			succeeded[c.Op]++
		case history.Held:
			r.Refusals++
		}
	}
	for _, op := range history.Ops() {
		switch {
		case succeeded[op] == 0:
			r.Failf(Progress, "no call of %s succeeded", op)
		case op.Acquires():
			r.Grants += succeeded[op]
		case op.Releases():
			r.Releases += succeeded[op]
		}
	}
	r.Renewals = succeeded[history.OpRenew] + len(f.renewals)
	r.Batches = len(f.byKind[history.Batch])
	for _, want := range []struct {
		count     int
		otherwise string
	}{
		{len(f.renewals), "no Lock was seen to renew itself"}, // a lock that lapses breaks no other rule
		{r.Batches, "no transaction served several locks"},
		{r.Sharings, "no lease was shared"},
		{r.Transfers, "no transfer was made"},
		{r.Observed, "Observe showed nothing"},
		{r.Notes, "no note was seen"},
		{r.WaitsRunOut, "no WithMaxWait ran out"},
		{r.MinHolds, "no WithMinHold outlasted its release"},
		{len(f.byKind[history.Fault]), "no fault was carried out"},
	} {
		if want.count == 0 {
			r.Failf(Progress, "%s", want.otherwise)
		}
	}
	if cfg.Exact && r.Reuses == 0 { // A short run of real processes detaches too few grants to be sure of it.
		r.Failf(Progress, "no detached grant's lease was used again")
	}
	if r.Acked < cfg.MinUpdates {
		r.Failf(Progress, "%d updates were acknowledged; want at least %d", r.Acked, cfg.MinUpdates)
	}
}
