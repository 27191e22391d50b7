package check

import "github.com/etcdlock/etcdlock/testbed/campaign/history"

// checkTokens needs nothing from the observer: it compares each grant with those that had returned before it began.
func checkTokens(f *facts, r *Report) {
	earlier := map[string][]*call{}
	for _, c := range f.calls {
		if !c.granted() && (c.Op != history.OpDetach || c.ret.Outcome != history.OK) {
			continue
		}
		g := c.ret.Grant
		for _, e := range earlier[g.Name] {
			if e.ret.Grant.Token == g.Token || e.ret.At < c.At && e.ret.Grant.Token > g.Token {
				r.Failf(Tokens, "%v was granted at %v, after %v", g, c.ret.At, e.ret.Grant)
				break
			}
		}
		earlier[g.Name] = append(earlier[g.Name], c)
	}
}

// checkUpdates rebuilds each name's final value. A value is a set, and an update writes back the set that it read with
// itself added, so the final set is the last update and its ancestors.
func checkUpdates(f *facts, r *Report) {
	type update struct{ name, id string }
	parent, last := map[update]string{}, map[string]string{}
	for _, e := range f.byKind[history.Write] {
		parent[update{e.Grant.Name, e.ID}], last[e.Grant.Name] = e.Parent, e.ID
	}
	kept := map[update]bool{}
	for name, id := range last {
		for u := (update{name, id}); u.id != "" && !kept[u]; u.id = parent[u] {
			kept[u] = true
		}
	}
	for _, e := range f.byKind[history.Acked] {
		r.Acked++
		if !kept[update{e.Grant.Name, e.ID}] {
			r.Lost++
			r.Failf(Updates, "update %s under %v was acknowledged at %v, and is not in the final value", e.ID, e.Grant, e.At)
		}
	}
	r.StaleReads, r.StaleWrites = len(f.byKind[history.StaleRead]), len(f.byKind[history.StaleWrite])
}

func checkBank(f *facts, r *Report) {
	var total int64
	for _, e := range f.byKind[history.Transfer] {
		if r.Transfers++; e.Total != total {
			r.Failf(Bank, "the total had gone from %d to %d by transfer %s, at %v", total, e.Total, e.ID, e.At)
		}
		total = e.Total
	}
}
