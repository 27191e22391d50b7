package world

import (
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
	namePattern  = regexp.MustCompile(`(lock|slow)-\d+`)
	timePattern  = regexp.MustCompile(`\b(?:at|by) (\d+\.\d{3})\b`)
)

// Excerpt returns the part of a history that bears on a failure: the faults, and the latest events of the record that
// the failure mentions, of its name and of its lease.
func Excerpt(events []history.Event, failure string) []string {
	const most = 30
	name, lease, until := namePattern.FindString(failure), int64(0), events[len(events)-1].At
	if m := grantPattern.FindStringSubmatch(failure); m != nil {
		name = m[1]
		for _, e := range events {
			if e.Grant.Name == name && fmt.Sprint(int64(e.Grant.Token)) == m[2] {
				if until = e.At; e.Kind == history.Put {
					lease = e.Lease
				}
			}
		}
	}
	if m := timePattern.FindStringSubmatch(failure); m != nil {
		seconds, _ := strconv.ParseFloat(m[1], 64)
		until = history.Time(seconds * float64(time.Second)).Add(time.Millisecond)
	}

	var faults, lines []string
	calls := map[string]bool{}
	var belief history.Event
	for _, e := range events {
		about := name != "" && (e.Grant.Name == name || slices.Contains(e.Names, name))
		if e.Kind == history.Call {
			calls[e.ID] = about
		}
		switch {
		case e.Kind == history.Fault && e.Start <= until:
			faults = append(faults, Format(e))
		case e.At > until, e.Kind == history.Write, e.Kind == history.Acked, e.Kind == history.Witnessed:
		case e.Kind == history.Belief && about && e.Grant == belief.Grant && e.Until == belief.Until:
		case about, calls[e.ID], lease != 0 && e.Lease == lease && e.Grant.Name == "":
			if lines = append(lines, Format(e)); e.Kind == history.Belief {
				belief = e
			}
		}
	}
	return append(faults[max(0, len(faults)-most/3):], lines[max(0, len(lines)-most):]...)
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
