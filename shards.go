package etcdlock

import (
	"hash/crc32"
	"strings"

	"github.com/etcdlock/etcdlock/internal/note"
)

// Shards is the number of key prefixes that names are spread over. It is part of the record format: clients with
// different values would use different keys for one name, and so could hold it at the same time.
const Shards = 20

// Shard returns a name's shard, from 0 to [Shards]-1: the CRC-32 (IEEE) of its bytes, modulo Shards.
func Shard(name string) int { return int(crc32.ChecksumIEEE([]byte(name)) % Shards) }

// shardDir returns a shard's folder under the prefix: "/00/" to "/19/".
func shardDir(shard int) string {
	return string([]byte{'/', '0' + byte(shard/10), '0' + byte(shard%10), '/'})
}

// Key returns the key of a name's record in etcd. The name is not cleaned as a path: "a" and "a/" are different locks.
func (c *Client) Key(name string) string { return c.cfg.Prefix + shardDir(Shard(name)) + name }

// hintKey is the key of a lock's hint, which says which waiter goes next. Like every key that is not a record, it is
// outside the shards' folders.
func hintKey(prefix, name string) string { return prefix + "/next/" + name }

// probeKey may be read and watched, and is never written.
func probeKey(prefix string) string { return prefix + "/leases/" }

// isRecord reports whether a key is in the folder of its name's shard.
func isRecord(prefix, key string) bool {
	rest, ok := strings.CutPrefix(key, prefix)
	name := rest[min(len(rest), len("/00/")):]
	return ok && name != "" && strings.HasPrefix(rest, shardDir(Shard(name)))
}

// splitKey splits a key as etcd stores it into the prefix that a namespace wrapper added, if any, and the library's own
// key: a record, a note or a hint.
func splitKey(prefix, stored string) (namespace, key string, ok bool) {
	for i := range len(stored) {
		key = stored[i:]
		if strings.HasPrefix(key, prefix) &&
			(isRecord(prefix, key) || strings.HasPrefix(key, note.Key(prefix, "")) || strings.HasPrefix(key, hintKey(prefix, ""))) {
			return stored[:i], key, true
		}
	}
	return "", "", false
}
