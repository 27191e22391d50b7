package etcdlock

import (
	"fmt"
	"hash/crc32"
)

// Shards is the number of key prefixes that names are spread over. It is part of the record format: clients that
// disagreed on it would each grant the same name.
const Shards = 20

// Shard returns a name's shard, from 0 to [Shards]-1: the CRC-32 (IEEE) of its bytes, modulo Shards.
func Shard(name string) int { return int(crc32.ChecksumIEEE([]byte(name)) % Shards) }

// shardDir is what the keys of one shard begin with.
func shardDir(prefix string, shard int) string { return fmt.Sprintf("%s/%02d/", prefix, shard) }

// recordKey does not clean the name as a path: "a" and "a/" are different locks.
func recordKey(prefix, name string) string { return shardDir(prefix, Shard(name)) + name }

// guardDir, like every key that is not a record, is outside the shards' folders.
func guardDir(prefix string) string { return prefix + "/leases/" }

// Key returns the key of a name's record in etcd.
func (c *Client) Key(name string) string { return recordKey(c.cfg.Prefix, name) }
