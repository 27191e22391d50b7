package defect

import "github.com/etcdlock/etcdlock/testbed/campaign/check"

// A Defect is a mistake that lock libraries have made, or that this protocol invites, and that the checks must catch.
type Defect string

// The defects.
const (
	None Defect = ""
	// DeadlineFromReply counts a lease from when etcd's answer arrived, and not from when the request was sent.
	DeadlineFromReply Defect = "deadline-from-reply"
	// TermIgnored counts a keepalive that a deposed leader answered.
	TermIgnored Defect = "term-ignored"
	// ReleaseWithoutCompare deletes whatever record the name has. Either of a release's two compares would mostly
	// mask the loss of the other, so both go.
	ReleaseWithoutCompare Defect = "release-without-compare"
	// GrantWithoutGuard lets a late request land after the clean-up.
	GrantWithoutGuard Defect = "grant-without-guard"
	// UnknownOutcomeIgnored takes an unanswered grant for one that was not applied.
	UnknownOutcomeIgnored Defect = "unknown-outcome-ignored"
	// LeaseIdentifiesClaim lets two claims have one key on one lease, where each takes the record for its own.
	LeaseIdentifiesClaim Defect = "lease-identifies-claim"
	// ExclusiveLeaseShared puts locks that can be detached on shared leases.
	ExclusiveLeaseShared Defect = "exclusive-lease-shared"
	// AnyTakesTwo has DoAny ask for two names, and give one back.
	AnyTakesTwo Defect = "any-takes-two"
	// AnyDoesNotSettle has DoAny ask for another name while a request for the last may still land.
	AnyDoesNotSettle Defect = "any-does-not-settle"

	// RemovalUnnoticed neither watches nor reads a held record.
	RemovalUnnoticed Defect = "removal-unnoticed"
	// RenewalNotRetried gives a lease up at the first renewal that fails.
	RenewalNotRetried Defect = "renewal-not-retried"
	// LeaseNotReused lets each lease end once its locks have.
	LeaseNotReused Defect = "lease-not-reused"
)

// Breaks returns the rule that must catch the defect. A breach of another is no catch: it could have any cause.
func (d Defect) Breaks() check.Rule {
	return map[Defect]check.Rule{
		DeadlineFromReply: check.Beliefs, TermIgnored: check.Beliefs,
		ReleaseWithoutCompare: check.Removals,
		GrantWithoutGuard:     check.Orphans, UnknownOutcomeIgnored: check.Orphans,
		LeaseIdentifiesClaim: check.Tokens, ExclusiveLeaseShared: check.Exclusive,
		AnyTakesTwo: check.Sets, AnyDoesNotSettle: check.Sets,
		RemovalUnnoticed: check.Notice, RenewalNotRetried: check.Kept, LeaseNotReused: check.Guest,
	}[d]
}

var patches = map[Defect][]edit{
	DeadlineFromReply: {
		{"internal/lease/size.go", "term := (Term{From: sent,", "term := (Term{From: sent.Add(time.Since(sent)),"},
		{"internal/lease/renew.go", "return Term{From: sent,", "return Term{From: sent.Add(time.Since(sent)),"},
	},
	TermIgnored:           {{"internal/lease/renew.go", "case readTerm > keepalive.Term:", "case false:"}},
	ReleaseWithoutCompare: {{"release.go", "before := max(", "ch.If = nil; before := max("}},
	GrantWithoutGuard:     {{"internal/lease/reservation.go", "append(ch.If, l.guardBelow(r.epoch.bound))", "ch.If"}},
	UnknownOutcomeIgnored: {{"internal/lease/reservation.go", "if unknown {", "if false {"}},
	LeaseIdentifiesClaim: {
		{"internal/lease/pool.go", "maxShared = 4", "maxShared = 1"}, // so that the claims meet
		{"internal/lease/lease.go", "return reserved }", "return reserved && false }"},
	},
	ExclusiveLeaseShared: {{"acquire.go", "l.keys(), cl.share)", "l.keys(), true)"}},
	AnyTakesTwo: {{"acquire.go", "i := free[rand.N(len(free))]", `i := free[rand.N(len(free))]
		if j := free[0]; j != i {
			if spare, err := c.grant(ctx, cl, cl.names[j:j+1], cl.records[j:j+1]); err == nil {
				defer spare.Release(ctx)
			}
		}`}},
	AnyDoesNotSettle: {{"acquire.go", "if cl.dropped != nil {", "if false {"}},
	RemovalUnnoticed: {
		{"renew.go", "func (l *Lock) watch() {", "func (l *Lock) watch() { return;"},
		{"internal/lease/audit.go", "r.holder.Lost(ErrRemoved)", ""},
	},
	RenewalNotRetried: {{"internal/lease/renew.go", "case errors.Is(err, ErrGone):", "case err != nil:"}},
	LeaseNotReused: {{
		"internal/lease/pool.go", "case l.retired && l.owned == 0:",
		"case l.retired && l.owned == 0, len(l.keys) == 0 && !l.droppedAt.IsZero():",
	}},
}
