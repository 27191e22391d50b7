// Package etcdlock grants named locks on etcd, each with a fencing token.
//
// A lock has one holder at a time, and frees itself when its holder dies. But a holder can pause for longer than its
// lease and then carry on, so no lock keeps data safe on its own. Each grant therefore has a [Token] that is larger
// than the tokens of all earlier grants of that name, and the resource refuses a token that is smaller than the largest
// it has seen. That check is called a fence. Use a [Fence] in memory, an [SQLFence] in a database, a [FenceHandler] in
// an HTTP service, package grpcfence in a gRPC one, or [Client.Cmp] in etcd itself.
//
// Start with [Connect], [New] and [Client.Do]. [Client.DoAll] takes several names at once, and [Client.DoAny] any one
// of several. [Client.TryAcquire] and [Client.Acquire] return a [Lock] that the caller must release, and
// [Client.Observe] reports who holds a lock as that changes. Package etcdtest runs a real etcd, with faults, inside a
// test. The promises and their limits are in docs/guarantees.md.
//
// # How it works
//
// A held lock is one key in etcd, <prefix>/<shard>/<name>, called its record. The record's value names the holder, and
// its mod revision is the token. etcd deletes the record when its lease ends. A grant puts the record if it is absent,
// and a release deletes the record if it is unchanged.
//
// Ending a lease is etcd's slowest operation. So a Client's locks with the same TTL share a lease, up to 250 keys, and
// the Client renews that lease even while it carries no lock. Because the lease already exists, a grant takes one round
// trip. [Lock.Detach] moves a record to a lease of its own.
//
// A renewal is a keepalive and a linearizable read of the lease's records, sent side by side. The renewal counts only
// if the read shows no newer raft term than the keepalive did, because a deposed leader still answers keepalives. The
// lease's locks are then valid for nine tenths of the TTL from when the renewal was sent, and a timer ends them at that
// deadline. A lock ends sooner if a watch, or the next renewal's read, finds its record removed. When a renewal fails,
// the Client dials a separate connection and tries again there.
//
// etcd may apply an unanswered request at any later time, which can leave a record that no lock owns. So after each
// renewal a clean-up, called a sweep, deletes such records from the lease.
//
// There is no queue in etcd. The waiter that began first, called the runner-up, writes a hint at <prefix>/next/<name>,
// and other waiters let it go next. Hints only make waiting fair: mutual exclusion does not depend on them.
//
// Requests of one kind that are waiting at the same moment go as one batch. A request that is still unanswered when a
// later request has been answered is hedged: it is sent again, to another member, and the first answer wins.
package etcdlock
