package checkup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
)

const defaultQuota = 2 << 30

// These have the first release with a fix, for each minor version of etcd 3 that lacked it. From checksPermissions on, a
// paused member also serves no stale linearizable read.
var (
	checksPermissions = map[int]int{4: 42, 5: 28, 6: 9}
	checksQuota       = map[int]int{4: math.MaxInt, 5: 33, 6: 14, 7: 1}
)

// member is what one endpoint said.
type member struct {
	endpoint string
	err      error
	header   *pb.ResponseHeader       // nil from a proxy that refuses the status
	status   *clientv3.StatusResponse // nil if this user may not read it
}

func (m member) usable() bool { return m.status == nil || m.status.Leader != 0 && !m.status.IsLearner }

// probeAll gives each endpoint a connection and a login of its own, since they may not be of one cluster.
func (c *Checkup) probeAll(ctx context.Context, endpoints []string) []member {
	members := make([]member, len(endpoints))
	var probes sync.WaitGroup
	for i, endpoint := range endpoints {
		probes.Go(func() {
			m := &members[i]
			_ = connect.Insist(ctx, func() error {
				// An attempt that the deadline cut short says less than the one before it.
				if latest := c.probe(ctx, endpoint, endpoints); ctx.Err() == nil || m.endpoint == "" {
					*m = latest
				}
				if m.status != nil && m.status.Leader == 0 {
					return etcdlock.ErrUnavailable
				}
				return m.err
			})
		})
	}
	probes.Wait()
	return members
}

func (c *Checkup) probe(ctx context.Context, endpoint string, all []string) member {
	conn, err := c.Etcd.Dial(ctx, []string{endpoint}, all)
	if err != nil {
		return member{endpoint: endpoint, err: err}
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, connect.Timeout)
	defer cancel()
	// The client's own Status would dial again.
	remote := clientv3.RetryMaintenanceClient(conn.Client, conn.ActiveConnection())
	status, err := clientv3.NewMaintenanceFromMaintenanceClient(remote, conn.Client).Status(ctx, endpoint)
	if err == nil {
		return member{endpoint: endpoint, header: status.Header, status: status}
	}
	if errors.Is(err, rpctypes.ErrPermissionDenied) { // Some releases keep the status for root.
		var list *clientv3.MemberListResponse
		if list, err = conn.MemberList(ctx, clientv3.WithSerializable()); err == nil {
			return member{endpoint: endpoint, header: list.Header}
		}
	}
	return member{endpoint: endpoint, err: conn.Explain(err)}
}

// checkEndpoints returns the members that answered.
func (c *Checkup) checkEndpoints(members []member) (answered []member) {
	for _, m := range members {
		switch away, isAway := errors.AsType[*connect.UnreachableError](m.err); {
		case m.err == nil:
			answered = append(answered, m)
		case isAway:
			c.Report(Unchecked, "the cluster, version and alarms of %s, which is unreachable: %s", m.endpoint, away.Why)
		case connect.Denied(m.err):
			c.Report(Fail, "no permission at %s (%v); check --user and its password, the certificate or the JWT",
				m.endpoint, m.err)
		default:
			c.Report(Unchecked, "the cluster, version and alarms of %s: %v", m.endpoint, m.err)
		}
	}
	return answered
}

// checkIdentity reports whether all are of one cluster, and of the right one.
func (c *Checkup) checkIdentity(members []member) bool {
	members = slices.DeleteFunc(slices.Clone(members), func(m member) bool { return m.header.GetClusterId() == 0 })
	if len(members) == 0 {
		c.Report(Unchecked, "the cluster's ID: no endpoint told it")
		return true
	}
	id := members[0].header.ClusterId
	switch {
	case slices.ContainsFunc(members, func(m member) bool { return m.header.ClusterId != id }):
		var each []string
		for _, m := range members {
			each = append(each, fmt.Sprintf("%s is of %x", m.endpoint, m.header.ClusterId))
		}
		c.Report(Fail, "the endpoints are of different clusters, so a lock can have two holders: %s; "+
			"remove the strangers, and set --cluster-id", strings.Join(each, ", "))
	case c.Locks.ClusterID != 0 && c.Locks.ClusterID != id:
		c.Report(Fail, "the cluster's ID is %x, and not %x; correct the endpoints or --cluster-id", id, c.Locks.ClusterID)
	default:
		c.Report(OK, "the cluster's ID is %x; to accept no other, use --cluster-id %[1]x", id)
		return true
	}
	return false
}

func (c *Checkup) checkStatus(members []member) {
	for _, m := range members {
		if m.status == nil {
			c.Report(Unchecked, "the version, alarms and quota of %s: only root may read them there", m.endpoint)
			continue
		}
		c.checkVersion(m)
		c.checkQuota(m)
		if m.status.Leader == 0 {
			c.Report(Warn, "%s has no leader, and can grant nothing; see that it reaches a majority of its peers", m.endpoint)
		}
	}
	c.checkAlarms(members)
}

func (c *Checkup) checkVersion(m member) {
	const fixed = "at least 3.5.33, 3.6.14 or 3.7.1"
	var major, minor, patch int
	switch _, err := fmt.Sscanf(m.status.Version, "%d.%d.%d", &major, &minor, &patch); {
	case err != nil:
		c.Report(Unchecked, "the version of %s: it says %q", m.endpoint, m.status.Version)
	case major < 3 || major == 3 && minor < 4:
		c.Report(Fail, "%s runs etcd %s, which is too old; upgrade to %s", m.endpoint, m.status.Version, fixed)
	case major == 3 && patch < checksQuota[minor]:
		lacks := "does not check nested transactions against the quota"
		if patch < checksPermissions[minor] {
			lacks += " or for permissions, and can serve a stale read after a pause"
		}
		c.Report(Warn, "%s runs etcd %s, on which locks work, but which %s; upgrade to %s",
			m.endpoint, m.status.Version, lacks, fixed)
	default:
		c.Report(OK, "%s runs etcd %s", m.endpoint, m.status.Version)
	}
}

func (c *Checkup) checkQuota(m member) {
	size, quota := m.status.DbSize, cmp.Or(m.status.DbSizeQuota, defaultQuota)
	use := fmt.Sprintf("%.1f MiB, %d%% of", float64(size)/(1<<20), 100*size/quota)
	which := "its quota"
	if m.status.DbSizeQuota == 0 {
		which = "the default quota"
		c.Report(Unchecked, "the quota of %s, which this release does not tell; its database is %s %s", m.endpoint, use, which)
	}
	switch {
	case quota < 0:
		c.Report(OK, "%s has no quota", m.endpoint)
	case 100*size/quota >= 80:
		c.Report(Warn, "the database of %s is %s %s; compact and defragment it, or raise --quota-backend-bytes",
			m.endpoint, use, which)
	case m.status.DbSizeQuota > 0:
		c.Report(OK, "the database of %s is %s %s", m.endpoint, use, which)
	}
}

// checkAlarms goes by the status, in which each member lists the whole cluster's, with or without a quorum.
func (c *Checkup) checkAlarms(members []member) {
	var alarms []string
	known := false
	for _, m := range members {
		if m.status != nil {
			alarms, known = append(alarms, m.status.Errors...), true
		}
	}
	alarms = slices.DeleteFunc(alarms, func(text string) bool { return !strings.Contains(text, "alarm:") })
	slices.Sort(alarms)
	for _, alarm := range slices.Compact(alarms) {
		remedy := "replace the member that raised it"
		if strings.Contains(alarm, pb.AlarmType_NOSPACE.String()) {
			remedy = "compact, defragment each member"
		}
		c.Report(Fail, "etcd grants no lock under an alarm (%s); %s, and then run: etcdctl alarm disarm",
			strings.TrimSpace(alarm), remedy)
	}
	if known && len(alarms) == 0 {
		c.Report(OK, "there is no alarm")
	}
}

// checkMembership goes by the IDs that the endpoints gave as well as by their addresses, since a member has many names.
func (c *Checkup) checkMembership(ctx context.Context, conn *connect.Conn, members []member) {
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), connect.Timeout)
	defer cancel()
	list, err := conn.MemberList(ctx, clientv3.WithSerializable())
	if err != nil {
		c.Report(Unchecked, "the members: %v", conn.Explain(err))
		return
	}
	if slices.ContainsFunc(list.Members, func(peer *pb.Member) bool { return peer.ID == 0 }) || len(list.Members) == 0 {
		c.Report(Unchecked, "the members: a proxy answered, which lists only itself; run check on the members too")
		return
	}
	complete := true
	for _, peer := range list.Members {
		if peer.IsLearner || slices.ContainsFunc(members, func(m member) bool { return m.is(peer) }) {
			continue
		}
		complete = false
		c.Report(Warn, "no endpoint answered as member %q, so it was not checked, and is no help when another fails; "+
			"add it to the endpoints: %s", peer.Name, strings.Join(peer.ClientURLs, ","))
	}
	if complete {
		c.Report(OK, "every voting member is among the endpoints")
	}
}

func (m member) is(peer *pb.Member) bool {
	return m.header.GetMemberId() == peer.ID || slices.ContainsFunc(peer.ClientURLs, func(url string) bool {
		return url == m.endpoint || strings.HasSuffix(url, "://"+m.endpoint)
	})
}
