// Package etcdlock grants named locks on etcd, each with a fencing token.
//
// A lock has one holder at a time, and frees itself when its holder dies. But a holder can pause for longer than its
// lease and then carry on, so no lock keeps data safe on its own. Each grant therefore has a [Token] that is larger
// than all before it, and the resource refuses an older token than one it has seen: with a [Fence] in memory, an
// [SQLFence] in a database, a [FenceHandler] in an HTTP service, package grpcfence in a gRPC one, or [Client.Cmp] in
// etcd itself.
//
// Start with [Connect], [New] and [Client.Do]. [Client.DoAll] takes several names at once, and [Client.DoAny] any one of several.
// [Client.TryAcquire] and [Client.Acquire] return a [Lock] to hold by hand, and [Client.Observe] follows a holder.
// Package etcdtest runs a real etcd, with faults, inside a test. The promises and their limits are in docs/guarantees.md.
//
// # How it works
//
// A lock is the key <prefix>/<shard>/<name>. Its value is the holder, its lease frees it, and its mod revision is the
// token. A grant puts the key if it is absent, and a release deletes it if it is still the same.
//
// Ending a lease is what etcd is slowest at. So a Client's locks share one lease for each TTL, which is renewed even while
// it is idle. That also makes a grant one round trip. [Lock.Detach] moves a record to a lease of its own.
//
// A renewal is a keepalive and a linearizable read of the lease's records, sent side by side. It counts only if the read
// shows no newer raft term, and makes the lease's locks valid for nine tenths of the TTL from when it was sent. A timer
// ends them at that deadline. A watch, or else the read, ends one sooner if its record is removed. A renewal that fails
// dials a connection of its own.
//
// A request that went unanswered may be applied at any later time. So a sweep follows each renewal, and deletes the records
// on the lease that no lock owns.
//
// There is no queue in etcd. The waiter that began first leaves a hint, <prefix>/next/<name>, and other waiters let it go
// next. No safety rests on that.
//
// Requests of one kind that are waiting at the same moment go as one batch. A request that later ones have overtaken is
// hedged: it is sent again, to another member, and the first answer wins.
package etcdlock
