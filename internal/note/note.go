// Package note is the format of the key that says why a lock is held, and since when.
package note

import (
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// Key is outside the shards' folders, so that a client which knows no notes never meets one.
func Key(prefix, name string) string { return prefix + "/notes/" + name }

// Value is what a grant puts at the Key, beside its record.
func Value(text string, since time.Time) string {
	return since.UTC().Format(time.RFC3339Nano) + " " + text
}

// Read returns zeros unless the grant with this token put the note. Any other was left by an earlier grant.
func Read(kv *mvccpb.KeyValue, token int64) (text string, since time.Time) {
	if kv == nil || kv.ModRevision != token {
		return "", time.Time{}
	}
	at, text, _ := strings.Cut(string(kv.Value), " ")
	since, err := time.Parse(time.RFC3339Nano, at)
	if err != nil {
		return "", time.Time{}
	}
	return text, since
}
