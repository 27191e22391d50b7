// Package checkup tests an etcd cluster for what docs/operations.md warns of. It writes nothing but a lock of its own.
package checkup

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
)

const (
	slowWrite = 100 * time.Millisecond
	// maxHistory is in revisions: about 500 MB of locks, and three times what an hour's retention keeps of 10 million
	// locks a day.
	maxHistory = 5_000_000
)

// Level is how much a finding matters.
type Level string

// Only Fail breaks a promise of the library.
const (
	OK        Level = "ok"
	Warn      Level = "warning"
	Fail      Level = "FAIL"
	Unchecked Level = "unchecked"
)

// Checkup is one examination of a cluster.
type Checkup struct {
	Etcd   *connect.Flags
	Locks  etcdlock.Config
	Folder string // what the keys of all locks begin with
	Report func(level Level, format string, args ...any)
}

// Run reports each finding. It waits for the endpoints under start, and does the rest under ctx. It returns an error if
// etcd was away, or the Config is invalid.
func (c *Checkup) Run(ctx, start context.Context) error {
	var endpoints []string
	if err := connect.Insist(start, func() (err error) {
		endpoints, err = c.Etcd.Endpoints(start)
		return err
	}); err != nil {
		return err
	}
	members := c.probeAll(start, endpoints)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	answered := c.checkEndpoints(members)
	if len(answered) == 0 {
		c.Report(Unchecked, "everything else: no endpoint could be asked")
		return &connect.UnreachableError{Where: strings.Join(endpoints, ","), Why: "no endpoint could be asked"}
	}
	same := c.checkIdentity(answered)
	c.checkStatus(answered)
	const rest = "the members, the permission, the speed of writes and compaction"
	if !same {
		c.Report(Unchecked, rest+": it is not clear which cluster is meant")
		return nil
	}
	if !slices.ContainsFunc(answered, member.usable) {
		c.Report(Unchecked, rest+": no endpoint is a voting member with a leader")
		return &connect.UnreachableError{Where: strings.Join(endpoints, ","), Why: "no quorum"}
	}
	conn, err := c.Etcd.Dial(ctx, endpoints, endpoints) // as every other command connects
	if err != nil {
		c.Report(Unchecked, rest+": %v", err)
		return err
	}
	c.checkMembership(ctx, conn, members)
	err = c.checkLocks(ctx, conn)
	c.checkCompaction(ctx, conn)
	return cmp.Or(ctx.Err(), err)
}

func (c *Checkup) checkLocks(ctx context.Context, conn *connect.Conn) error {
	write, err := c.tryLock(ctx, conn)
	switch err = conn.Explain(err); {
	case err == nil:
		c.Report(OK, "a lock under %s was taken and released", c.Folder)
		if write > slowWrite {
			c.Report(Warn, "a write takes %v, which is slow; look at the network, and at "+
				"etcd_disk_wal_fsync_duration_seconds", write.Round(time.Millisecond))
		} else {
			c.Report(OK, "a write takes %v", write.Round(100*time.Microsecond))
		}
		return nil
	case errors.Is(err, etcdlock.ErrWrongCluster):
		c.Report(Fail, "the endpoints are not surely of one cluster, so a lock could have two holders: %v", err)
	case errors.Is(err, etcdlock.ErrUnavailable), errors.Is(err, etcdlock.ErrInvalid), ctx.Err() != nil:
		c.Report(Unchecked, "the permission and the speed of writes: %v", err)
		return err
	case connect.Denied(err):
		c.Report(Fail, "no permission on %s (%v); check --prefix and --user, or run: "+
			"etcdctl role grant-permission ROLE --prefix readwrite %[1]s", c.Folder, err)
	default:
		c.Report(Fail, "a lock of our own failed (%v); mend the faults above, or see etcd's log", err)
	}
	c.Report(Unchecked, "the speed of writes: no lock could be taken")
	return nil
}

// tryLock verifies the endpoints, since clusters can share an ID. It then takes a lock three times, and returns the
// median time of a release, which is one write.
func (c *Checkup) tryLock(ctx context.Context, conn *connect.Conn) (time.Duration, error) {
	client, err := etcdlock.New(conn.Client, c.Locks)
	if err != nil {
		return 0, err
	}
	defer client.Close()
	if err := client.Verify(ctx); err != nil {
		return 0, err
	}
	var writes [3]time.Duration
	name := "etcdlock-check/" + rand.Text()
	for i := range writes {
		lock, err := client.TryAcquire(ctx, name)
		if err != nil {
			return 0, err
		}
		began := time.Now()
		if err := lock.Release(context.WithoutCancel(ctx)); err != nil {
			return 0, err
		}
		writes[i] = time.Since(began)
	}
	slices.Sort(writes[:])

	// That was one shard, and a role may cover only some.
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), connect.Timeout)
	defer cancel()
	_, err = conn.Get(ctx, c.Folder, clientv3.WithPrefix(), clientv3.WithCountOnly())
	return writes[1], err
}

// checkCompaction reads the past, since etcd does not tell its settings.
func (c *Checkup) checkCompaction(ctx context.Context, conn *connect.Conn) {
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), connect.Timeout)
	defer cancel()
	now, err := conn.Get(ctx, c.Folder)
	if err != nil {
		c.Report(Unchecked, "compaction: %v", conn.Explain(err))
		return
	}
	old := max(1, now.Header.Revision-maxHistory)
	switch _, err := conn.Get(ctx, c.Folder, clientv3.WithRev(old)); {
	case errors.Is(err, rpctypes.ErrCompacted):
		c.Report(OK, "history has been compacted")
	case err != nil:
		c.Report(Unchecked, "compaction: %v", conn.Explain(err))
	default:
		c.Report(Warn, "history is not being compacted, or not yet: revisions %d to %d are all kept; start etcd with "+
			"--auto-compaction-mode=periodic --auto-compaction-retention=1h", old, now.Header.Revision)
	}
}
