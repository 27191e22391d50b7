package checkup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
	"github.com/etcdlock/etcdlock/internal/task"
)

const defaultQuota = 2 << 30

// firstGoodPatch has, for each minor version of etcd 3, the first release that checks nested transactions for quota
// and permissions.
var firstGoodPatch = map[int]int{5: 33, 6: 14, 7: 1}

// member is what one endpoint said.
type member struct {
	endpoint string
	err      error
	conn     *connect.Conn
	header   *pb.ResponseHeader
	status   *clientv3.StatusResponse // nil if this user may not read it
}

// probeAll gives each endpoint a connection and a login of its own, since they may not be of one cluster.
func (c *Checkup) probeAll(ctx context.Context) []member {
	members := make([]member, len(c.Endpoints))
	var probes sync.WaitGroup
	for i := range members {
		probes.Go(func() {
			m := &members[i]
			m.endpoint = c.Endpoints[i]
			if m.conn, m.err = c.Etcd.DialOne(ctx, c.Endpoints, i); m.err == nil {
				m.err = m.conn.Explain(m.probe(ctx))
			}
		})
	}
	probes.Wait()
	return members
}

func (m *member) probe(ctx context.Context) error {
	_, patient := ctx.Deadline()
	if !patient {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, requestTimeout)
		defer cancel()
	}
	// The client's own Status would dial again.
	remote := clientv3.RetryMaintenanceClient(m.conn.Client, m.conn.ActiveConnection())
	maintenance := clientv3.NewMaintenanceFromMaintenanceClient(remote, m.conn.Client)
	status, err := maintenance.Status(ctx, m.endpoint)
	for err == nil {
		m.header, m.status = status.Header, status
		if status.Leader != 0 || !patient || !task.Sleep(ctx, 200*time.Millisecond) {
			return nil
		}
		status, err = maintenance.Status(ctx, m.endpoint)
	}
	if !errors.Is(err, rpctypes.ErrPermissionDenied) { // Some releases keep the status for root.
		return err
	}
	list, err := m.conn.MemberList(ctx, clientv3.WithSerializable())
	if err == nil {
		m.header = list.Header
	}
	return err
}

// checkEndpoints returns the members that answered.
func (c *Checkup) checkEndpoints(members []member) (answered []member) {
	for _, m := range members {
		switch away, isAway := errors.AsType[*connect.UnreachableError](m.err); {
		case m.err == nil:
			answered = append(answered, m)
		case isAway:
			c.report(Unchecked, "the cluster, version and alarms of %s, which is unreachable: %s", m.endpoint, away.Why)
		case connect.Denied(m.err):
			c.report(Fail, "no permission at %s (%v); check --user and its password, the certificate or the JWT",
				m.endpoint, m.err)
		default:
			c.report(Unchecked, "the cluster, version and alarms of %s: %v", m.endpoint, m.err)
		}
	}
	return answered
}

// checkIdentity reports whether all are of one cluster, and of the right one.
func (c *Checkup) checkIdentity(members []member) bool {
	id := members[0].header.ClusterId
	switch {
	case slices.ContainsFunc(members, func(m member) bool { return m.header.ClusterId != id }):
		var each []string
		for _, m := range members {
			each = append(each, fmt.Sprintf("%s is of %x", m.endpoint, m.header.ClusterId))
		}
		c.report(Fail, "the endpoints are of different clusters, so a lock can have two holders: %s; "+
			"remove the strangers, and set --cluster-id", strings.Join(each, ", "))
	case c.Locks.ClusterID != 0 && c.Locks.ClusterID != id:
		c.report(Fail, "the cluster's ID is %x, and not %x; correct the endpoints or --cluster-id", id, c.Locks.ClusterID)
	default:
		c.report(OK, "the cluster's ID is %x; to accept no other, use --cluster-id %[1]x", id)
		return true
	}
	return false
}

func (c *Checkup) checkStatus(members []member) {
	for _, m := range members {
		if m.status == nil {
			c.report(Unchecked, "the version, alarms and quota of %s: only root may read them there", m.endpoint)
			continue
		}
		c.checkVersion(m)
		c.checkQuota(m)
		if m.status.Leader == 0 {
			c.report(Warn, "%s has no leader, and can grant nothing; see that it reaches a majority of its peers", m.endpoint)
		}
	}
	c.checkAlarms(members)
}

func (c *Checkup) checkVersion(m member) {
	var major, minor, patch int
	switch _, err := fmt.Sscanf(m.status.Version, "%d.%d.%d", &major, &minor, &patch); {
	case err != nil:
		c.report(Unchecked, "the version of %s: it says %q", m.endpoint, m.status.Version)
	case major < 3 || major == 3 && (minor < 5 || patch < firstGoodPatch[minor]):
		c.report(Fail, "%s runs etcd %s, which is too old to check every request for quota and permissions; "+
			"upgrade to at least 3.5.33, 3.6.14 or 3.7.1", m.endpoint, m.status.Version)
	default:
		c.report(OK, "%s runs etcd %s", m.endpoint, m.status.Version)
	}
}

func (c *Checkup) checkQuota(m member) {
	size, quota := m.status.DbSize, cmp.Or(m.status.DbSizeQuota, defaultQuota)
	use := fmt.Sprintf("%.1f MiB, %d%% of", float64(size)/(1<<20), 100*size/quota)
	which := "its quota"
	if m.status.DbSizeQuota == 0 {
		which = "the default quota"
		c.report(Unchecked, "the quota of %s, which etcd tells only from 3.6; its database is %s %s", m.endpoint, use, which)
	}
	switch {
	case quota < 0:
		c.report(OK, "%s has no quota", m.endpoint)
	case 100*size/quota >= 80:
		c.report(Warn, "the database of %s is %s %s; compact and defragment it, or raise --quota-backend-bytes",
			m.endpoint, use, which)
	case m.status.DbSizeQuota > 0:
		c.report(OK, "the database of %s is %s %s", m.endpoint, use, which)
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
		c.report(Fail, "etcd grants no lock under an alarm (%s); %s, and then run: etcdctl alarm disarm",
			strings.TrimSpace(alarm), remedy)
	}
	if known && len(alarms) == 0 {
		c.report(OK, "there is no alarm")
	}
}

// checkMembership goes by the IDs that the endpoints gave, since a member has many names, and by its address only for
// an endpoint that gave none.
func (c *Checkup) checkMembership(ctx context.Context, conn *connect.Conn, members []member) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	list, err := conn.MemberList(ctx, clientv3.WithSerializable())
	if err != nil {
		c.report(Unchecked, "the members: %v", conn.Explain(err))
		return
	}
	complete := true
	for _, peer := range list.Members {
		if peer.IsLearner || slices.ContainsFunc(members, func(m member) bool { return m.is(peer) }) {
			continue
		}
		complete = false
		c.report(Warn, "no endpoint answered as member %q, so it was not checked, and is no help when another fails; "+
			"add it to the endpoints: %s", peer.Name, strings.Join(peer.ClientURLs, ","))
	}
	if complete {
		c.report(OK, "every voting member is among the endpoints")
	}
}

func (m member) is(peer *pb.Member) bool {
	if m.err == nil {
		return m.header.MemberId == peer.ID
	}
	return slices.ContainsFunc(peer.ClientURLs, func(url string) bool {
		return url == m.endpoint || strings.HasSuffix(url, "://"+m.endpoint)
	})
}
