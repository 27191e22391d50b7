package world

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// What the detail of a failure may mention.
var (
	grantPattern = regexp.MustCompile(`([a-z]+-\d+)#(\d+)`)
	namePattern  = regexp.MustCompile(`(lock|slow|quiet|hot)-\d+`)
	timePattern  = regexp.MustCompile(`\b(?:at|by) (\d+\.\d{3})\b`)
)

// Excerpt returns the part of a history that bears on a failure: the faults, and the latest events of the records that
// the failure mentions, of their names and of their leases.
func Excerpt(events []history.Event, failure string) []string {
	const most = 30
	names, leases, until := mentioned(events, failure)
	named := func(name string) bool { return slices.Contains(names, name) }
	var faults, lines []string
	calls := map[string]bool{}
	believed := map[history.Grant]history.Time{}
	for _, e := range events {
		about := named(e.Grant.Name) || slices.ContainsFunc(e.Names, named)
		if e.Kind == history.Call {
			calls[e.ID] = about
		}
		last, repeated := believed[e.Grant]
		switch {
		case e.Kind == history.Fault && e.Start <= until:
			faults = append(faults, Format(e))
		case e.At > until, e.Kind == history.Write, e.Kind == history.Acked, e.Kind == history.Witnessed:
		case e.Kind == history.Belief && repeated && e.Until == last:
		case about, calls[e.ID], leases[e.Lease] && e.Grant.Name == "":
			if lines = append(lines, Format(e)); e.Kind == history.Belief {
				believed[e.Grant] = e.Until
			}
		}
	}
	return append(faults[max(0, len(faults)-most/3):], lines[max(0, len(lines)-most):]...)
}

// mentioned returns the names in a failure, the leases of its records, and its end: the latest time that it gives, or
// else the last event of any of its records, or else that of the history.
func mentioned(events []history.Event, failure string) (names []string, leases map[int64]bool, until history.Time) {
	leases = map[int64]bool{}
	var lastEvent history.Time
	for _, m := range grantPattern.FindAllStringSubmatch(failure, -1) {
		for _, e := range events {
			if e.Grant.Name == m[1] && fmt.Sprint(int64(e.Grant.Token)) == m[2] {
				if lastEvent = max(lastEvent, e.At); e.Kind == history.Put {
					leases[e.Lease] = true
				}
			}
		}
	}
	for _, m := range timePattern.FindAllStringSubmatch(failure, -1) {
		seconds, _ := strconv.ParseFloat(m[1], 64)
		until = max(until, history.Time(seconds*float64(time.Second)).Add(time.Millisecond))
	}
	return namePattern.FindAllString(failure, -1), leases, cmp.Or(until, lastEvent, events[len(events)-1].At)
}

// Format puts an event on one line, with times in seconds.
func Format(e history.Event) string {
	var b strings.Builder
	fmt.Fprintf(&b, "%9.4f %-5s %-10s", time.Duration(e.At).Seconds(), e.Process, e.Kind)
	add := func(set bool, format string, v any) {
		if set {
			fmt.Fprintf(&b, " "+format, v)
		}
	}
	add(e.ID != "", "%s", e.ID)
	add(e.Op != "", "%s", e.Op)
	add(e.Outcome != "", "%s", e.Outcome)
	add(e.Names != nil, "%v", e.Names)
	add(e.Grant.Token != 0, "%v", e.Grant)
	add(e.Grant.Token == 0 && e.Grant.Name != "", "%s", e.Grant.Name)
	add(e.Grant.Token == 0 && e.Grant.Holder != "", "(%s)", e.Grant.Holder)
	add(e.TTL != 0, "TTL %v", e.TTL)
	add(e.MinHold != 0, "min hold %v", e.MinHold)
	add(e.MaxWait != nil, "max wait %v", e.MaxWait)
	add(e.Note != "", "note %q", e.Note)
	add(e.Listed != nil, "%v", e.Listed)
	add(e.Lease != 0, "lease %x", e.Lease)
	add(e.Revision != 0, "revision %d", e.Revision)
	add(e.Term != 0, "term %d", e.Term)
	add(e.Start != 0, "from %v", e.Start)
	add(e.Until != 0, "until %v", e.Until)
	add(e.Detail != "", "%s", e.Detail)
	return b.String()
}
