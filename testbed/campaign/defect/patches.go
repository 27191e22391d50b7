package defect

import "github.com/etcdlock/etcdlock/testbed/campaign/check"

// A Defect is a mistake that lock libraries have made, or that this protocol invites, and that the checks must catch.
type Defect string

// None is the library as it is.
const None Defect = ""

// Breaks returns the rule that must catch the defect. A breach of another is no catch: it could have any cause.
func (d Defect) Breaks() check.Rule { return patches[d].breaks }

type patch struct {
	breaks check.Rule
	common bool // real processes show it in a short run
	edits  []edit
}

const (
	leaseGo       = "internal/lease/lease.go"
	reservationGo = "internal/lease/reservation.go"
	sweepGo       = "internal/lease/sweep.go"
	unrenewedGo   = "internal/lease/unrenewed.go"
	renewGo       = "internal/store/renew.go"
	clusterGo     = "internal/store/cluster.go"
	waitGo        = "internal/waitq/wait.go"
)

// Where two safeguards would mask the loss of each other, a patch removes both.
var patches = map[Defect]patch{
	// Grants and releases.
	"release-without-compare": {check.Removals, true, []edit{{"release.go", "before := max(", "ch.If = nil; before := max("}}},
	"key-reserved-twice": {check.Tokens, false, []edit{
		{reservationGo, "m.find(records...); other != nil", "m.find(records...); false"},
	}},
	"adopts-other-holder": {check.Linearizable, false, []edit{
		{"acquire.go", "found != nil && unknown", "found != nil"},
		{"acquire.go", " || string(kv.Value) != l.holder", ""},
	}},
	"adopts-other-lease": {check.Tokens, false, []edit{
		{"acquire.go", "found != nil && unknown", "found != nil"},
		{"acquire.go", "!l.reservation.Has(kv, token) ||", "kv == nil || kv.ModRevision != token ||"},
	}},
	"any-takes-two": {check.Sets, true, []edit{{"acquire.go", "		t := c.targetOf(req, indexes[i], indexes[i]+1)\n", `		t := c.targetOf(req, indexes[i], indexes[i]+1)
		if i == 0 && len(indexes) > 1 {
			j := indexes[1]
			if spare, err := c.askFor(ctx, req, c.targetOf(req, j, j+1), true); err == nil {
				defer spare.Release(ctx)
			}
		}
`}}},

	// The sweep.
	"no-sweep-after-renewal": {check.Orphans, false, []edit{{leaseGo, "l.list = true", ""}}},
	"no-sweep": {check.Orphans, true, []edit{
		{sweepGo, "deletes = append(deletes, Delete(read.Found))", ""},
	}},
	"sweep-without-compare": {check.Removals, false, []edit{{sweepGo, "store.HasRevision(key, kv.ModRevision), ", ""}}},
	"sweep-looks-before-reading": {check.Removals, false, []edit{
		{sweepGo, "	if len(keys) == 0 {", `	m.mu.Lock()
	before := maps.Clone(l.keys)
	m.mu.Unlock()
	reserved = func(key string) bool { return before[key] != nil || l.hints[key] > 0 }
	if len(keys) == 0 {`},
	}},
	"unswept-lease-kept": {check.Orphans, false, []edit{{leaseGo, "if l.retired && len", "if false && len"}}},
	"close-sweeps-locks": {check.Removals, true, []edit{
		{"client.go", "l.end(ErrClosed)", "l.end(ErrClosed); l.reservation.Abandon(0)"},
	}},
	"failed-move-ends-min-hold": {check.MinHold, false, []edit{{"release.go", "case holding:", "case false:"}}},
	"old-read-ends-lock":        {check.Kept, false, []edit{{reservationGo, "read.Revision < r.token ||", ""}}},
	"read-ends-moving-lock":     {check.Kept, false, []edit{{reservationGo, "|| r.busy ||", "||"}}},
	"idle-lease-let-go":         {check.Guest, false, []edit{{leaseGo, "idle >= mainIdle", "idle >= 0"}}},

	// Detach and Client.Renew.
	"detach-shares-lease": {check.Exclusive, true, []edit{{"move.go", "l.move(ctx, to.ID,", "l.move(ctx, l.reservation.ID(),"}}},
	"detach-probes-by-renewing": {check.Orphans, false, []edit{
		{unrenewedGo, "!read.On(looking[i].ID)", "read.Revision > 0"},
		{unrenewedGo, " || reads[0].On(d.ID)", ""},
		{unrenewedGo, "return read.On(d.ID) }", "return read.On(d.ID) && !reads[0].On(d.ID) }"},
	}},
	"detach-without-renewing": {check.Beliefs, false, []edit{
		{unrenewedGo, "m.cfg.Store.KeepAlive(ctx, d.ID)", "m.cfg.Store.Lease(ctx, d.ID)"},
	}},
	"renew-extends-others":  {check.Exclusive, true, []edit{{"renew.go", "err == nil && !shared", "err == nil"}}},
	"renew-claims-full-ttl": {check.Beliefs, false, []edit{{"renew.go", "min(state.Left-state.TTL, 0)", "0"}}},

	// Renewal.
	"deadline-from-reply": {check.Beliefs, true, []edit{{leaseGo, "= renewed.Sent,", "= time.Now(),"}}},
	"term-ignored":        {check.Beliefs, false, []edit{{"internal/store/keepalive.go", "case readTerm > l.Term:", "case false:"}}},
	"renewal-not-retried": {check.Kept, false, []edit{
		{renewGo, "case res.err == nil || errors.Is(res.err, ErrGone):", "case true || errors.Is(res.err, ErrGone):"},
		{leaseGo, "if errors.Is(err, store.ErrGone) {", "if err != nil {"},
	}},
	"renewal-never-dials":     {check.Kept, false, []edit{{renewGo, "case attempt == 0:", "case true:"}}},
	"renewal-ignores-records": {check.Linearizable, false, []edit{{leaseGo, "m.Check(renewal.Records, renewed.Reads)", ""}}},
	"removal-unnoticed":       {check.Notice, false, []edit{{reservationGo, "h.Lost(ErrRemoved)", "_ = h"}}},

	// Which cluster.
	"any-cluster-counts":    {check.Linearizable, false, []edit{{clusterGo, "header.GetClusterId() == 0", "true"}}},
	"busier-cluster-counts": {check.Linearizable, false, []edit{{clusterGo, "id == c.successor ||", "true ||"}}},

	// Waiting.
	"no-runner-up":         {check.Turn, false, []edit{{waitGo, "return w.untilLastCall() <= 0", "return true"}}},
	"later-hint-stays":     {check.Turn, false, []edit{{waitGo, "if !w.owns(n) && !w.follows(n) {", "if n.hint == 0 {"}}},
	"hint-goes-stale-late": {check.Turn, false, []edit{{waitGo, "staleAfter = ", "staleAfter = 4 * "}}},
	"stale-hint-stays":     {check.Turn, false, []edit{{waitGo, ", append(grant.Delete, key)", ", grant.Delete"}}},
	"stray-hint-stays":     {check.Recovery, false, []edit{{sweepGo, "l.hints[key] > 0", `len(key) > 15 && key[9:15] == "/next/"`}}},
}
