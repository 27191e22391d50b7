package main

import (
	"fmt"
	"time"
)

const (
	// never stands for a time that had not come when the trial ended.
	never = time.Duration(-1)

	maxLeaseEnds = 10 // a second, without a fault
	slowWrite    = time.Second
	waitFactor   = 3 // how many times Mutex's worst wait ours may be
)

// A fleetOutcome is what happened in one trial.
type fleetOutcome struct {
	*scenario
	ttl      time.Duration
	baseline *fleetOutcome // Mutex's, if it ran

	lost                 int // of callers, bystanders and the fault's own holder
	calls, failed        int
	writes, failedWrites int
	worstWrite           time.Duration
	leaseEnds            float64         // a second
	latencies            []time.Duration // before the fault
	quick                time.Duration   // see quickLimit
	normalAfter          time.Duration   // since the fault
	deciles              []time.Duration // the ninth of each second, after the warm-up
	timeline             string

	// Each fault sets some of these.
	left               int // records that stayed, or calls of the fault that did not get their answer
	freeAfter          time.Duration
	leasesMade         int
	worstWait, contest time.Duration
	note               string
}

// A requirement says what it asks for, and whether an outcome meets that.
type requirement func(fleetOutcome) (text string, met bool)

func noLockLost(o fleetOutcome) (string, bool)    { return "no lock lost", o.lost == 0 }
func noCallFailed(o fleetOutcome) (string, bool)  { return "no call failed", o.failed == 0 }
func noWriteFailed(o fleetOutcome) (string, bool) { return "no write failed", o.failedWrites == 0 }
func noLeaseMade(o fleetOutcome) (string, bool)   { return "no lease made", o.leasesMade == 0 }
func noneLeft(o fleetOutcome) (string, bool)      { return "none left", o.left == 0 }

func noSlowWrite(o fleetOutcome) (string, bool) {
	return fmt.Sprint("every write under ", slowWrite), o.worstWrite < slowWrite
}

func fewLeaseEnds(o fleetOutcome) (string, bool) {
	return fmt.Sprintf("under %d lease ends a second", maxLeaseEnds), o.leaseEnds < maxLeaseEnds
}

func normalInTime(o fleetOutcome) (string, bool) {
	return fmt.Sprint("normal within ", o.recovery), o.normalAfter != never && o.normalAfter <= o.recovery
}

func freeInTime(o fleetOutcome) (string, bool) {
	limit := o.ttl + time.Second
	return fmt.Sprint("free within ", limit), o.left == 0 && o.freeAfter <= limit
}

// fairTurns also wants the wait to be shorter than the contest, whose end ends any wait.
func fairTurns(o fleetOutcome) (string, bool) {
	limit := min(waitFactor*o.baseline.worstWait, o.contest)
	return "a turn within " + seconds(limit), o.worstWait < limit
}

func (o fleetOutcome) missed(requirements []requirement) (missed []string) {
	for _, check := range requirements {
		if text, met := check(o); !met {
			missed = append(missed, text)
		}
	}
	return missed
}

// fleetColumns are the row's name, an outcome's cells, and the verdict.
var fleetColumns = []string{
	"Row", "Locks lost", "Calls failed", "Lease ends /s", "Normal after", "Median / p99, ms", "Worst write", "Note", "Result",
}

func (o fleetOutcome) cells() []string {
	var normal string
	switch {
	case o.fault == nil:
	case o.normalAfter == never:
		normal = "never"
	default:
		normal = whole(o.normalAfter.Seconds()) + " s"
	}
	if o.fault != nil && o.quick > leastQuick {
		normal += " (" + whole(1000*o.quick.Seconds()) + " ms)"
	}
	write := fixed(o.worstWrite.Seconds(), 2) + " s"
	if o.failedWrites > 0 {
		write += "; " + outOf(o.failedWrites, o.writes) + " failed"
	}
	return []string{whole(o.lost), outOf(o.failed, o.calls), fixed(o.leaseEnds, 1), normal, medianAndP99(o.latencies), write, o.note}
}
