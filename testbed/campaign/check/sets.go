package check

import "github.com/etcdlock/etcdlock/testbed/campaign/history"

// checkSets looks at every record that a DoAll or a DoAny put, returned to it or not. Only a holder that no other call
// uses tells which those are.
func checkSets(f *facts, r *Report) {
	byHolder := map[string][]*record{}
	for _, rec := range f.records {
		if rec.movedFrom == nil {
			byHolder[rec.Holder] = append(byHolder[rec.Holder], rec)
		}
	}
	uses := map[string]int{}
	for _, e := range f.byKind[history.Call] {
		if e.Op.Acquires() {
			uses[e.Grant.Holder]++
		}
	}
	for _, e := range f.byKind[history.Call] {
		records := byHolder[e.Grant.Holder]
		switch {
		case uses[e.Grant.Holder] != 1:
		case e.Op == history.OpDoAll:
			for _, rec := range records {
				for _, name := range e.Names {
					if f.byGrant[history.Grant{Name: name, Holder: rec.Holder, Token: rec.Token}] == nil {
						r.Failf(Sets, "DoAll of %v took %v without %s", e.Names, rec.Grant, name)
					}
				}
			}
		case e.Op == history.OpDoAny:
			for i, rec := range records {
				for _, earlier := range records[:i] {
					if earlier.storedAt(int64(rec.Token)) && !f.mayBeLate(e, earlier, rec) {
						r.Failf(Sets, "DoAny of %v took both %v and %v", e.Names, earlier.Grant, rec.Grant)
					}
				}
			}
		}
	}
}

// mayBeLate reports whether one of a DoAny's two records may be the work of a request that it had given up on. Those are
// left to the rule for orphans.
func (f *facts) mayBeLate(doAny history.Event, earlier, later *record) bool {
	return f.withRenewals().troubled(doAny.Process, doAny.At, later.put.to) && (earlier.grant == nil || later.grant == nil)
}
