//go:build linux || darwin

package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func TestASecretInPlaceOfTheProgramNeverReachesEtcd(t *testing.T) {
	t.Parallel()
	prefix, etcd := "/"+unique("secret"), cluster.Client()
	history := etcd.Watch(patiently(t), prefix+"/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
	<-history
	for _, program := range []string{"/bin/echo -u alice:hunter2 /hunter2", "PASSWORD=hunter2"} {
		start(t, cluster.Endpoints(), "run", "--prefix", prefix, "x", program, "true").wantExit(127, ".")
	}
	start(t, cluster.Endpoints(), "run", "--prefix", prefix, "x", "true", "hunter2").wantExit(0, "")
	for changes := range history {
		for _, event := range changes.Events {
			if value := string(event.Kv.Value); strings.Contains(value, "hunter2") {
				t.Errorf("%s was set to %q", event.Kv.Key, value)
			} else if strings.HasSuffix(value, " true") {
				return
			}
		}
	}
	t.Error("the last run left no note")
}

func TestSinceCountsFromTheGrantAndNotFromTheWait(t *testing.T) {
	t.Parallel()
	var replies atomic.Int64
	server := etcdtest.New(t, editReplies(func(_, reply any, err error) (any, error) {
		replies.Add(1)
		return reply, err
	}))
	client, err := etcdlock.New(server.Client(), etcdlock.Config{TTL: time.Minute})
	check(t, err)
	defer client.Close()
	first, err := client.Acquire(patiently(t), "x")
	check(t, err)
	p := start(t, server.Endpoints(), "acquire", "--holder", "second", "--note", "next", "--ttl", "1m", "--verbose", "x")
	eventually(t, "the wait", func() bool { return strings.Contains(p.stderr(), "waiting for") })
	waiting, before := time.Now(), replies.Load()
	// Since is when the winning attempt was made, so one that is under way now must not be the one to win.
	eventually(t, "later attempts", func() bool { return replies.Load() >= before+5 })
	check(t, first.Release(patiently(t)))
	p.line()
	record, err := client.Inspect(patiently(t), "x")
	if check(t, err); record.Note != "next" || record.Since.Before(waiting) {
		t.Errorf("got %+v; want the note, and a time after %v", record, waiting)
	}
}

func TestListReadsNotesByThePage(t *testing.T) {
	t.Parallel()
	const locks = 1100 // more than a page
	var requests atomic.Int64
	server := etcdtest.New(t, editReplies(func(request, reply any, err error) (any, error) {
		switch request.(type) {
		case *pb.RangeRequest, *pb.LeaseTimeToLiveRequest:
			requests.Add(1)
		}
		return reply, err
	}))
	// One lock is the library's. The others copy its note's format, since so many grants at once would starve other tests.
	client, err := etcdlock.New(server.Client(), etcdlock.Config{TTL: 10 * time.Minute})
	check(t, err)
	_, err = client.Acquire(patiently(t), "0", etcdlock.WithNote("for 0"))
	check(t, err)
	client.Close()
	var puts []clientv3.Op
	for i := 1; i < locks; i++ {
		name := fmt.Sprint(i)
		puts = append(puts, clientv3.OpPut(client.Key(name), "me"),
			clientv3.OpPut("/etcdlock/notes/"+name, "2026-03-02T09:00:00.123456789Z for "+name))
	}
	for batch := range slices.Chunk(puts, 128) {
		_, err = server.Client().Txn(patiently(t)).Then(batch...).Commit()
		check(t, err)
	}
	_, err = server.Client().Put(patiently(t), fmt.Sprintf("/etcdlock/%02d/7", etcdlock.Shard("7")), "a later holder")
	check(t, err)

	requests.Store(0)
	var listed []record
	check(t, json.Unmarshal([]byte(start(t, server.Endpoints(), "list", "--json").line()), &listed))
	if n := requests.Load(); len(listed) != locks || n > locks/10 {
		t.Errorf("%d locks in %d requests; want %d in a few", len(listed), n, locks)
	}
	var inSmallPages []record
	line := start(t, server.Endpoints(), "list", "--json", "--max-recv-bytes", "9000").line()
	if check(t, json.Unmarshal([]byte(line), &inSmallPages)); len(inSmallPages) != locks {
		t.Errorf("%d locks under --max-recv-bytes; want %d", len(inSmallPages), locks)
	}
	for _, r := range append(listed, inSmallPages...) {
		want := "for " + r.Name
		if r.Name == "7" {
			want = ""
		}
		if r.Note != want || r.Since.IsZero() != (want == "") {
			t.Fatalf("%s has the note %q since %v; want %q", r.Name, r.Note, r.Since, want)
		}
	}
}

func TestAnotherProgramsNoteStaysTextAndFailsNoCommand(t *testing.T) {
	t.Parallel()
	prefix := "/" + unique("foreign")
	for name, note := range map[string]string{
		"a": "2026-03-02T09:00:00Z \x1b[2J\t\u009b\xff",
		"b": "0000-01-01T00:00:00+01:00 too early",
		"c": "9999-12-31T23:59:59-01:00 too late",
	} {
		_, err := cluster.Client().Txn(patiently(t)).Then(
			clientv3.OpPut(fmt.Sprintf("%s/%02d/%s", prefix, etcdlock.Shard(name), name), "other"),
			clientv3.OpPut(prefix+"/notes/"+name, note)).Commit()
		check(t, err)
	}
	for command, want := range map[string]string{
		"list --json":     `"note":"\u001b[2J\t\u009b\ufffd"`,
		"status --json b": `"holder":"other"`,
		"status --json c": `"holder":"other"`,
	} {
		p := start(t, cluster.Endpoints(), append(strings.Fields(command), "--prefix", prefix)...)
		if line := p.line(); !strings.Contains(line, want) {
			t.Errorf("%s printed %q; want %s in it", command, line, want)
		}
	}
	p := start(t, cluster.Endpoints(), "list", "--long", "--prefix", prefix)
	p.line()
	if row, want := p.line(), `"\x1b[2J\t\u009b\xff"`; !strings.HasSuffix(row, want) {
		t.Errorf("got the row %q; want %s at its end", row, want)
	}
}
