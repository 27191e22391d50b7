package main

import (
	"cmp"
	"context"
	"errors"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/internal/note"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

const maxNoteBytes = 256

func noteOptions(text string) []etcdlock.Option {
	if text == "" {
		return nil
	}
	return []etcdlock.Option{etcdlock.WithNote(text)}
}

// defaultNote is a program's name, made fit for a note: no name may keep a job from running.
func defaultNote(program string) string {
	// What names no program may be a whole command line in quotes, or VARIABLE=value, and either can hold a secret.
	if _, err := exec.LookPath(program); err != nil && !errors.Is(err, exec.ErrDot) {
		return ""
	}
	name := printable(filepath.Base(program))
	return strings.ToValidUTF8(name[:min(len(name), maxNoteBytes)], "")
}

// addNotes reads the notes of the names that begin with prefix, a page at a time. The library gives a note only through
// Inspect, which would ask etcd's leader about each lock's lease.
func (s *settings) addNotes(ctx context.Context, prefix string, held []etcdlock.Record) error {
	dir := note.Key(strings.TrimRight(s.prefix, "/"), "")
	var tasks task.Group
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	etcd := store.New(store.Config{
		Etcd: s.conn.Client, ClusterID: s.clusterID, HedgeDelay: 300 * time.Millisecond, ProbeKey: dir, Life: ctx, Tasks: &tasks,
	})
	notes := map[string]*mvccpb.KeyValue{}
	for from, more := dir+prefix, len(held) > 0; more; {
		page, rest, err := etcd.Page(ctx, from, clientv3.GetPrefixRangeEnd(dir+prefix))
		if err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		for _, kv := range page {
			notes[string(kv.Key)], from = kv, string(kv.Key)+"\x00"
		}
		more = rest
	}
	for i, r := range held {
		held[i].Note, held[i].Since = note.Read(notes[dir+r.Grant.Name], int64(r.Grant.Token))
	}
	return nil
}
