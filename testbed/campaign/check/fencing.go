package check

import "github.com/etcdlock/etcdlock/testbed/campaign/history"

// checkTokens needs nothing from the observer: it compares each grant with those that had returned before it began.
func checkTokens(f *facts, r *Report) {
	earlier := map[string][]*call{}
	for _, c := range f.calls {
		if !c.granted() {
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
	parent, last := map[string]string{}, map[string]string{}
	for _, e := range f.byKind[history.Write] {
		parent[e.ID], last[e.Grant.Name] = e.Parent, e.ID
	}
	kept := map[string]bool{}
	for _, id := range last {
		for ; id != "" && !kept[id]; id = parent[id] {
			kept[id] = true
		}
	}
	for _, e := range f.byKind[history.Acked] {
		r.Acked++
		if !kept[e.ID] {
			r.Lost++
			r.Failf(Updates, "update %s under %v was acknowledged at %v, and is not in the final value", e.ID, e.Grant, e.At)
		}
	}
	r.StaleReads, r.StaleWrites = len(f.byKind[history.StaleRead]), len(f.byKind[history.StaleWrite])
}
