package defect

// A Defect is a mistake that lock libraries have made, and that the campaign must catch.
type Defect string

// The defects.
const (
	None Defect = ""
	// DeadlineFromReply counts a lease from when etcd's answer arrived, and not from when the request was sent.
	DeadlineFromReply Defect = "deadline-from-reply"
	// ReleaseWithoutCompare deletes whatever record the name has. Either of a release's two compares would mostly
	// mask the loss of the other, so both go.
	ReleaseWithoutCompare Defect = "release-without-compare"
	// LeaseReused keeps the lease of an unanswered grant for the next one, and so does not revoke it.
	LeaseReused Defect = "lease-reused"
)

var patches = map[Defect][]edit{
	DeadlineFromReply: {
		{"lease.go", "confirmed: sent}", "confirmed: time.Now()}"},
		{"renew.go", "l.renewed(sent, ttl)", "sent = time.Now(); l.renewed(sent, ttl)"},
	},
	ReleaseWithoutCompare: {{"txn.go", "[]clientv3.Cmp{hasToken(key, token), owner}", "nil"}},
	LeaseReused:           {{"acquire.go", "l.doubt = doubt\n", "_ = doubt\n"}},
}
