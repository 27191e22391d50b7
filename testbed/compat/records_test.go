package compat

import (
	"strings"
	"testing"
	"time"
)

// The first release has no notes.
func writesNotes(v version) bool { return v != released[0] }

// longest returns a text of n bytes, with characters of several bytes and the separators of keys and notes.
func longest(start string, n int) string {
	text := start + strings.Repeat("é /日", (n-len(start))/len("é /日"))
	return text + strings.Repeat("z", n-len(text))
}

func TestLongestRecordsAndNotesAreReadWhole(t *testing.T) {
	inBothDirections(t, released, func(owner, other user) {
		holder, note := longest("holder", 256), longest("note", 256)
		var flags []string
		if writesNotes(owner.version) {
			flags = []string{"--note", note}
		}
		began := time.Now().Truncate(time.Second)
		detached := owner.acquire(longest("detached", 1024), holder, flags...)
		running, job := owner.run(longest("running", 1024), holder, flags...)
		other.wantListed(detached, running) // A note is not taken for a lock, even where notes are unknown.

		if !writesNotes(owner.version) || !writesNotes(other.version) {
			note = ""
		}
		for _, listed := range other.list() {
			for _, r := range []record{listed, other.status(listed.Name)} {
				timely := !r.Since.Before(began) && !r.Since.After(time.Now())
				if r.grant != listed.grant || r.Note != note || timely != (note != "") {
					other.Errorf("read %+v, want %+v with the note %q", r, listed.grant, note)
				}
			}
		}

		// The first release leaves the note in etcd, where it must not pass for the next grant's.
		other.want(0, "release", detached.args()...)
		next := other.acquire(detached.Name, "next")
		if r := owner.status(next.Name); r.grant != next || r.Note != "" {
			owner.Errorf("read %+v, want %+v and no note", r, next)
		}
		if code := job.finish(owner.T); code != 0 {
			owner.Errorf("the job ended with %d", code)
		}
	})
}
