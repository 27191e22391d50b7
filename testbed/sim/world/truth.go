package world

import (
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/observer"
	"github.com/etcdlock/etcdlock/testbed/sim/model"
)

// truth stands in for the campaign's observer. That one brackets each revision between a read and a watch event, and
// needs a key on a lease to see it end. The model just tells, so the checks get exact times, and no requests are added.
type truth struct {
	log       *history.Log
	term      uint64
	witnessed map[int64]bool
}

func newTruth(log *history.Log) *truth { return &truth{log: log, witnessed: map[int64]bool{}} }

func (t *truth) election(term uint64, revision int64) {
	for _, seen := range []uint64{t.term, term} {
		t.log.Add(history.Event{Kind: history.Probe, Start: t.log.Now(), Revision: revision, Term: seen})
	}
	t.term = term
}

func (t *truth) change(c model.Change) {
	if len(c.Events) == 0 { // An empty lease has ended, which takes no revision.
		t.log.Add(history.Event{Kind: history.LeaseEnd, Lease: c.EndedLease})
		return
	}
	t.log.Add(history.Event{Kind: history.Probe, Start: t.log.TimeOf(c.Committed), Revision: c.Revision - 1, Term: t.term})
	if c.EndedLease != 0 {
		t.log.Add(history.Event{Kind: history.LeaseEnd, Lease: c.EndedLease, Revision: c.Revision})
	}
	for _, event := range c.Events {
		kv := event.Kv
		name, isRecord := observer.RecordName(kv.Key)
		e := history.Event{Kind: history.Delete, Revision: c.Revision, Grant: history.Grant{Name: name}}
		switch hinted, isHint := observer.HintName(kv.Key); {
		case isHint:
			e.Kind, e.Grant.Name, e.Lease, e.Detail = history.Hint, hinted, kv.Lease, string(kv.Value)
		case !isRecord: // No check reads these, but they explain a failure.
			e = history.Event{Kind: otherKey, Revision: c.Revision, Lease: kv.Lease, Detail: event.Type.String() + " " + string(kv.Key)}
		case event.Type == mvccpb.PUT:
			e.Kind, e.Lease = history.Put, kv.Lease
			e.Grant.Holder, e.Grant.Token = string(kv.Value), etcdlock.Token(c.Revision)
			if !t.witnessed[kv.Lease] {
				t.witnessed[kv.Lease] = true
				t.log.Add(history.Event{Kind: history.Witnessed, Lease: kv.Lease})
			}
		}
		t.log.Add(e)
	}
}

// otherKey is the change of a note.
const otherKey history.Kind = "other-key"
