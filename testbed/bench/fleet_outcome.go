package main

import (
	"fmt"
	"time"
)

// never stands for a time that had not come when the trial ended.
const never = time.Duration(-1)

// A fleetOutcome is what happened in one trial.
type fleetOutcome struct {
	scenario
	ttl time.Duration

	lost                 int // of callers, bystanders and the fault's own holder
	calls, failed        int
	writes, failedWrites int
	worstWrite           time.Duration
	leaseEnds            float64         // a second
	latencies            []time.Duration // before the fault
	quick                time.Duration   // see quickLimit
	normalAfter          time.Duration   // since the fault
	doneAfter            time.Duration   // until the dead process's last record went, or the last waiter was served
	left                 int             // records that stayed, or waiters that were not served
	deciles              []time.Duration // the ninth of each second, after the warm-up
	timeline             string
}

// A requirement says what it asks for, and whether an outcome meets that.
type requirement func(fleetOutcome) (text string, met bool)

func noLockLost(o fleetOutcome) (string, bool)    { return "no lock lost", o.lost == 0 }
func noCallFailed(o fleetOutcome) (string, bool)  { return "no call failed", o.failed == 0 }
func noWriteFailed(o fleetOutcome) (string, bool) { return "no write failed", o.failedWrites == 0 }
func allServed(o fleetOutcome) (string, bool)     { return "all served", o.left == 0 }

func fewLeaseEnds(o fleetOutcome) (string, bool) {
	return fmt.Sprintf("under %d lease ends a second", maxLeaseEnds), o.leaseEnds < maxLeaseEnds
}

func normalInTime(o fleetOutcome) (string, bool) {
	return fmt.Sprint("normal within ", o.recovery), o.normalAfter != never && o.normalAfter <= o.recovery
}

func freeInTime(o fleetOutcome) (string, bool) {
	limit := o.ttl + expirySlack
	return fmt.Sprint("free within ", limit), o.left == 0 && o.doneAfter <= limit
}

func (o fleetOutcome) missed(requirements []requirement) (missed []string) {
	for _, check := range requirements {
		if text, met := check(o); !met {
			missed = append(missed, text)
		}
	}
	return missed
}

func (o fleetOutcome) cells(baseline fleetOutcome) []string {
	var normal, ratios, note string
	if o.normalAfter == never {
		normal = "never"
	} else if !o.faultless() {
		normal = whole(o.normalAfter.Seconds()) + " s"
	}
	if !o.faultless() && o.quick > leastQuick {
		normal += " (" + whole(1000*o.quick.Seconds()) + " ms)"
	}
	if len(baseline.latencies) > 0 {
		ratio := func(q float64) string {
			return fixed(float64(quantile(o.latencies, q))/float64(quantile(baseline.latencies, q)), 2)
		}
		ratios = ratio(0.5) + " / " + ratio(0.99)
	}
	switch {
	case o.dying > 0 && o.left > 0:
		note = outOf(o.left, o.dying) + " not free after " + seconds(o.doneAfter)
	case o.dying > 0:
		note = whole(o.dying) + " free after " + seconds(o.doneAfter)
	case o.waiters > 0:
		note = outOf(o.waiters-o.left, o.waiters) + " served in " + seconds(o.doneAfter)
	}
	return []string{
		whole(o.lost), outOf(o.failed, o.calls), fixed(o.leaseEnds, 1), normal, medianAndP99(o.latencies), ratios,
		outOf(o.failedWrites, o.writes), fixed(o.worstWrite.Seconds(), 2) + " s", note,
	}
}

func outOf(n, all int) string { return whole(n) + " of " + whole(all) }

func seconds(d time.Duration) string { return fixed(d.Seconds(), 1) + " s" }
