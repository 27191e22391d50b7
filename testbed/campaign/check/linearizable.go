package check

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// An effect is what a step needs of one name's state, and does to it.
type effect int

const (
	creates  effect = iota // the name is free, and the token is its largest yet; then the grant is its record
	removes                // the grant is the record; then the name is free
	replaces               // the old grant is the record; then the grant is
	sees                   // the grant is the record, or, if it is zero, the name is free
	misses                 // the grant is not the record
)

type step struct {
	effect effect
	grant  history.Grant
	label  string
	old    history.Grant
}

type state struct {
	record  history.Grant
	largest int64
}

func (s state) after(st step) (bool, state) {
	switch token := int64(st.grant.Token); st.effect {
	case creates:
		return s.record == history.Grant{} && token > s.largest, state{st.grant, token}
	case removes:
		return s.record == st.grant, state{largest: s.largest}
	case replaces:
		return s.record == st.old, state{st.grant, token}
	case sees:
		return s.record == st.grant, s
	default:
		return s.record != st.grant, s
	}
}

// model is deterministic. One in which a lease may expire at any moment accepts a grant at any moment, and so nearly
// every history. Here a record goes only by a step, and etcd's own events supply the steps that no call reported.
var model = porcupine.Model{
	Init: func() any { return state{} },
	Step: func(s, st, _ any) (bool, any) { return s.(state).after(st.(step)) },
	DescribeOperation: func(in, _ any) string {
		return fmt.Sprintf("%s %s", in.(step).label, describe(in.(step).grant))
	},
	DescribeState: func(s any) string { return describe(s.(state).record) },
}

func describe(g history.Grant) string {
	if g == (history.Grant{}) {
		return "free"
	}
	return g.String()
}

// steps are the operations of each name.
type steps map[string][]porcupine.Operation

func (s steps) add(name string, from, to history.Time, st step) {
	s[name] = append(s[name], porcupine.Operation{Input: st, Call: int64(from), Return: int64(to)})
}

func checkLinearizable(f *facts, cfg Config, r *Report) {
	all := steps{}
	for _, rec := range f.records {
		all.addRecord(f, rec)
	}
	for _, c := range f.calls {
		if c.Grant.Name != "" && all[c.Grant.Name] == nil {
			all[c.Grant.Name] = []porcupine.Operation{} // so that List speaks of it too
		}
		told := c.granted() || c.ret.Outcome == history.Held && !c.gaveWay() || c.Op == history.OpDetach && c.ret.Outcome == history.OK
		if told && (f.byGrant[c.ret.Grant] == nil || c.ret.Grant.Name != c.Grant.Name) {
			r.Failf(Linearizable, "%s's %s of %s told of %v, which etcd never stored there",
				c.Process, c.Op, c.Grant.Name, c.ret.Grant)
		}
		for _, g := range c.ret.Listed {
			if !strings.HasPrefix(g.Name, c.Prefix) {
				r.Failf(Linearizable, "%s was shown %v under the prefix %q", c.Process, g, c.Prefix)
			}
		}
	}
	for _, c := range f.calls {
		all.addCall(f, c)
	}
	for _, e := range f.renewals {
		// A deadline is good only if the record was there when the TTL that leads up to it began.
		ttl := cfg.TTL
		if rec := f.byGrant[e.Grant]; rec != nil {
			ttl, _ = f.periods(rec.lease)
		}
		all.add(e.Grant.Name, min(e.Until.Add(-ttl), e.At), e.At, step{effect: sees, grant: e.Grant, label: e.Process + " renewed"})
	}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		switch porcupine.CheckOperationsTimeout(model, all[name], cfg.Timeout) {
		case porcupine.Illegal:
			r.Failf(Linearizable, "no order fits the %d operations on %s: %s", len(all[name]), name, draw(name, all[name], cfg))
		case porcupine.Unknown:
			r.Failf(Progress, "the %d operations on %s were not checked within %v", len(all[name]), name, cfg.Timeout)
		}
	}
}

// addRecord adds what etcd did and no call owned up to.
func (s steps) addRecord(f *facts, rec *record) {
	switch {
	case rec.detach != nil:
		s.add(rec.Name, rec.detach.At, rec.detach.ret.At, step{replaces, rec.Grant, "detached", rec.detach.Grant})
	case rec.movedFrom != nil:
		s.add(rec.Name, rec.put.from, rec.put.to, step{replaces, rec.Grant, "moved", rec.movedFrom.Grant})
	case rec.grant == nil:
		s.add(rec.Name, rec.put.from, rec.put.to, step{effect: creates, grant: rec.Grant, label: "stray"})
	}
	if rec.removal == notRemoved || rec.movedTo != nil {
		return
	}
	// A release can beat the campaign's delete, and need not be the first to hear of a lease's end.
	mayBeRelease := rec.removal != byEtcd || f.unwitnessed(rec.lease)
	if !mayBeRelease || !slices.ContainsFunc(rec.calls, f.claimsRemoval) {
		label := "removed by " + string(rec.removal) + ":"
		s.add(rec.Name, rec.end.from, rec.end.to, step{effect: removes, grant: rec.Grant, label: label})
	}
}

func (s steps) addCall(f *facts, c *call) {
	add := func(name string, effect effect, g history.Grant) {
		label := fmt.Sprintf("%s %s: %s", c.Process, c.Op, c.ret.Outcome)
		s.add(name, c.At, c.ret.At, step{effect: effect, grant: g, label: label})
	}
	name, ok, lost := c.Grant.Name, c.ret.Outcome == history.OK, c.ret.Outcome == history.Lost
	switch {
	case c.ret.Outcome == history.Unknown:
	case c.granted():
		add(name, creates, c.ret.Grant)
	case c.Op == history.OpTryAcquire && c.ret.Outcome == history.Held, c.Op == history.OpInspect:
		add(name, sees, c.ret.Grant)
	case (c.Op == history.OpRenew || c.Op == history.OpCmp) && ok:
		add(name, sees, c.Grant)
	case f.claimsRemoval(c):
		add(name, removes, c.Grant)
	case (c.Op == history.OpRenew || c.Op == history.OpCmp) && lost, c.Op == history.OpReleaseGrant,
		c.Op == history.OpRelease && ok:
		// Not so the ErrLost of Lock.Release, which may come from the holder's clock.
		add(name, misses, c.Grant)
	case c.Op == history.OpList, c.Op == history.OpListPrefix:
		listed := map[string]history.Grant{}
		for _, g := range c.ret.Listed {
			listed[g.Name] = g
			if s[g.Name] == nil {
				s[g.Name] = []porcupine.Operation{}
			}
		}
		for name := range s {
			if strings.HasPrefix(name, c.Prefix) {
				add(name, sees, listed[name])
			}
		}
	}
}

// claimsRemoval reports whether a release says that it removed the record itself. One that may have sent its delete
// twice says only that the record is gone: it cannot tell its own first attempt from somebody else.
func (f *facts) claimsRemoval(c *call) bool {
	const beforeAnyResend = 50 * time.Millisecond // the library adds an attempt after 100 ms at the soonest
	if c.Op != history.OpRelease && c.Op != history.OpReleaseGrant || c.ret.Outcome != history.OK {
		return false
	}
	if rec := f.byGrant[c.Grant]; rec != nil && rec.movedTo != nil {
		return false
	}
	return c.ret.At.Sub(c.At) < beforeAnyResend && !f.during(c, history.FailedTxn)
}

// draw writes porcupine's picture, and says where.
func draw(name string, ops []porcupine.Operation, cfg Config) string {
	if cfg.PictureDir == "" {
		return "no picture"
	}
	slices.SortFunc(ops, func(a, b porcupine.Operation) int { return int(a.Call - b.Call) })
	var rows []int64 // until when each row of the picture is taken
	for i, op := range ops {
		row := slices.IndexFunc(rows, func(until int64) bool { return until < op.Call })
		if row < 0 {
			row, rows = len(rows), append(rows, 0)
		}
		ops[i].ClientId, rows[row] = row, op.Return
	}
	_, info := porcupine.CheckOperationsVerbose(model, ops, cfg.Timeout)
	path := filepath.Join(cfg.PictureDir, filepath.Base(name)+".html")
	if err := porcupine.VisualizePath(model, info, path); err != nil {
		return "no picture: " + err.Error()
	}
	return "see " + path
}
