package main

import (
	"context"
	"errors"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
)

const maxNoteBytes = 256

// defaultNote is a program's name, made fit for a note: no name may keep a job from running.
func defaultNote(program string) string {
	// What names no program may be a whole command line in quotes, or VARIABLE=value, and either can hold a secret.
	if _, err := exec.LookPath(program); err != nil && !errors.Is(err, exec.ErrDot) {
		return ""
	}
	name := printable(filepath.Base(program))
	return strings.ToValidUTF8(name[:min(len(name), maxNoteBytes)], "")
}

// addNotes reads the notes of records that are sorted by name, a page at a time, in the format of docs/guarantees.md.
// The library gives a note only through Inspect, which would ask etcd's leader about each lock's lease.
func (s *settings) addNotes(ctx context.Context, records []record) error {
	for dir, size := s.folder()+"notes/", int64(1000); len(records) > 0; {
		end := clientv3.WithRange(dir + records[len(records)-1].Name + "\x00")
		page, err := connect.Ask(ctx, func(ctx context.Context) (*clientv3.GetResponse, bool, error) {
			page, err := s.conn.Get(ctx, dir+records[0].Name, end, clientv3.WithLimit(size))
			return page, err == nil && page.Header.Revision >= int64(records[0].Token), err
		})
		if err != nil && size > 1 && strings.Contains(err.Error(), "larger than max") { // as under --max-recv-bytes
			size /= 10
			continue
		}
		if err != nil {
			return err
		}
		for _, kv := range page.Kvs {
			for ; len(records) > 0 && dir+records[0].Name <= string(kv.Key); records = records[1:] {
				at, text, _ := strings.Cut(string(kv.Value), " ")
				since, err := time.Parse(time.RFC3339Nano, at)
				// A note of any other revision was left by an earlier grant.
				if r := &records[0]; err == nil && dir+r.Name == string(kv.Key) && kv.ModRevision == int64(r.Token) {
					r.setNote(text, since)
				}
			}
		}
		if !page.More {
			break
		}
	}
	return nil
}
