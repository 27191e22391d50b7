// Package etcdlock grants named locks on etcd, each with a fencing token.
//
// A lock has one holder at a time, and frees itself when its holder dies. But a holder can pause for longer than its
// lease and then carry on, so no lock keeps data safe on its own. Each grant therefore has a [Token] that is larger
// than all before it, and the resource refuses an older token than one it has seen: with a [Fence] in memory, an
// [SQLFence] in a database, a [FenceHandler] in an HTTP service, or [Lock.Cmp] in etcd itself.
//
// Start with [New] and [Client.Do]. [Client.TryAcquire] answers at once, and [Client.Acquire] waits. Package etcdtest
// runs a real etcd, with faults, inside a test. The promises and their limits are in docs/guarantees.md.
//
// # How it works
//
// A lock is the key <prefix>/<shard>/<name>. Its value is the holder, its lease frees it, and its mod revision is the
// token. A grant puts the key if it is absent, and a release deletes it if it is still the same. Nothing else is
// written, and waiters keep nothing in etcd.
//
// A lease carries one lock at a time, so that it can be revoked without harm to another, and is reused after a clean
// release, so that a warm grant is one round trip. A request that went unanswered may be applied at any later time.
// Its lease is revoked instead of reused, which voids it.
//
// A renewal is a keepalive and a linearizable read, sent side by side. It counts only if the read shows the record
// unchanged and no newer raft term, and makes the lock valid for nine tenths of the TTL from when it was sent. A timer
// ends the lock at that deadline. A watch ends it sooner if the record is removed.
//
// Requests of one kind that are waiting at the same moment travel together. A slow request is joined by a copy, which
// gRPC sends to another member, and the first answer wins.
package etcdlock
