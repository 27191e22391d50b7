//go:build linux || darwin

package main

import (
	"context"
	"fmt"
	"io"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/etcdtest"
)

// wantFindings wants the exit code, and a line on stdout for each pattern. It returns all the lines.
func (p *invocation) wantFindings(code int, patterns ...string) string {
	p.t.Helper()
	got := p.wait()
	output, err := io.ReadAll(p.lines)
	check(p.t, err)
	if got != code || oneLine.MatchString(p.stderr()) != (code != 0) {
		p.t.Errorf("exit %d with %q; want %d. The findings:\n%s", got, p.stderr(), code, output)
	}
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)^" + pattern).Match(output) {
			p.t.Errorf("no finding matches %q:\n%s", pattern, output)
		}
	}
	return string(output)
}

func clusterID(t *testing.T, c *etcdtest.Cluster) uint64 {
	list, err := c.Client().MemberList(patiently(t))
	check(t, err)
	return list.Header.ClusterId
}

func TestCheckPassesAHealthyClusterAndLeavesItAsItWas(t *testing.T) {
	t.Parallel()
	three := etcdtest.New(t, etcdtest.WithMembers(3))
	etcd, all := three.Client(), three.Endpoints()
	put, err := etcd.Put(patiently(t), "/etcdlock/10/account/42", "somebody")
	check(t, err)
	start(t, all, "check").wantFindings(0, "warning +history is not being compacted.*--auto-compaction")

	_, err = etcd.Compact(patiently(t), put.Header.Revision)
	check(t, err)
	findings := start(t, all, "check").wantFindings(0, fmt.Sprintf("ok .*--cluster-id %x$", clusterID(t, three)),
		"ok +every voting member", "ok +there is no alarm", "ok +history", "ok +a lock under /etcdlock/", `\w+ +a write takes`)
	if regexp.MustCompile(`(?m)^(FAIL|unchecked|warning +[^a ])`).MatchString(findings) { // A busy machine writes slowly.
		t.Errorf("want no finding but ok:\n%s", findings)
	}
	keys, err := etcd.Get(patiently(t), "", clientv3.WithPrefix())
	check(t, err)
	for _, key := range keys.Kvs {
		if key.ModRevision != put.Header.Revision {
			t.Errorf("check left %s", key.Key)
		}
	}

	start(t, all[:2], "check").wantFindings(0, "warning +no endpoint answered as member .*"+all[2])
	leader := three.Leader()
	three.StopMember((leader + 1) % 3)
	start(t, all, "check").wantFindings(0, "unchecked +the cluster, version and alarms of ", "ok +every voting", "ok +a lock")
	three.StopMember(leader)
	eventually(t, "the last member to miss its leader", func() bool {
		status, err := etcd.Status(patiently(t), all[(leader+2)%3])
		return err == nil && status.Leader == 0
	})
	start(t, all, "check").wantFindings(exitUnavailable, "warning .* has no leader", "unchecked +the members, the permission")
	waiting := start(t, all[(leader+2)%3:][:1], "check", "--dial-timeout", "1m")
	three.RestartMember(leader)
	waiting.wantFindings(0, "ok +a lock")
}

func TestCheckFailsEndpointsOfDifferentClusters(t *testing.T) {
	t.Parallel()
	other := etcdtest.New(t)
	ours, theirs := clusterID(t, cluster), clusterID(t, other)
	start(t, append(other.Endpoints(), cluster.Endpoints()...), "check").wantFindings(exitUnfit,
		fmt.Sprintf("FAIL +the endpoints are of different clusters.* %x, .* %x;", theirs, ours), "unchecked +the members")
	start(t, other.Endpoints(), "check", "--cluster-id", fmt.Sprintf("%x", ours)).wantFindings(exitUnfit,
		fmt.Sprintf("FAIL +the cluster's ID is %x, and not %x", theirs, ours))
	now, err := other.Client().Get(patiently(t), "x")
	if check(t, err); now.Header.Revision != 1 {
		t.Error("check wrote to the wrong cluster")
	}
}

// A member that is restarted with --force-new-cluster is such a cluster.
func TestCheckFailsAnotherClusterThatHasTheSameID(t *testing.T) {
	t.Parallel()
	id := clusterID(t, cluster)
	twin := etcdtest.New(t, editReplies(func(_, reply any, err error) (any, error) {
		if answer, ok := reply.(interface{ GetHeader() *pb.ResponseHeader }); ok && answer.GetHeader() != nil {
			answer.GetHeader().ClusterId = id
		}
		return reply, err
	}))
	start(t, append(twin.Endpoints(), cluster.Endpoints()...), "check").wantFindings(exitUnfit,
		"ok +the cluster's ID", "FAIL +the endpoints are not surely of one cluster.*verify")
}

func TestClusterIDKeepsAJobOffAnotherCluster(t *testing.T) {
	t.Parallel()
	id := clusterID(t, cluster)
	wrong := start(t, cluster.Endpoints(), "run", "--cluster-id", fmt.Sprintf("%x", id+1), unique("id"), "true")
	for _, format := range []string{"%x", "0x%X", "%020d"} {
		start(t, cluster.Endpoints(), "run", "--cluster-id", fmt.Sprintf(format, id), unique("id"), "true").wantExit(0, "")
	}
	wrong.wantExit(exitOther, "cluster")
}

// editReplies lets a test pose as a server that it could not start: an old one, or one with years of history.
func editReplies(edit func(request, reply any, err error) (any, error)) etcdtest.Option {
	return etcdtest.WithConfig(func(c *embed.Config) {
		c.GRPCAdditionalServerOptions = append(c.GRPCAdditionalServerOptions, grpc.ChainUnaryInterceptor(
			func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
				reply, err := handle(ctx, request)
				return edit(request, reply, err)
			}))
	})
}

func TestCheckJudgesAMembersStatus(t *testing.T) {
	t.Parallel()
	type edit func(*pb.StatusResponse) error
	var current atomic.Pointer[edit]
	server := etcdtest.New(t, editReplies(func(_, reply any, err error) (any, error) {
		if status, ok := reply.(*pb.StatusResponse); ok && err == nil && current.Load() != nil {
			err = (*current.Load())(status)
		}
		return reply, err
	}))
	want := func(e edit, code int, patterns ...string) {
		t.Helper()
		current.Store(&e)
		start(t, server.Endpoints(), "check").wantFindings(code, patterns...)
	}
	version := func(v string) edit { return func(s *pb.StatusResponse) error { s.Version = v; return nil } }
	want(version("3.3.27"), exitUnfit, "FAIL .* runs etcd 3.3.27, which is too old.*upgrade")
	for _, old := range []string{"3.4.23", "3.5.21", "3.6.5"} {
		want(version(old), 0, "warning .* runs etcd "+old+", on which locks work.*quota or for permissions.*stale read.*upgrade")
	}
	for _, old := range []string{"3.4.42", "3.5.32", "3.6.13", "3.7.0"} {
		want(version(old), 0, "warning .* runs etcd "+old+", on which locks work.*quota; upgrade")
	}
	for _, good := range []string{"3.5.33", "3.6.14", "3.7.1", "3.8.0", "4.0.0"} {
		want(version(good), 0, "ok .* runs etcd "+good)
	}
	want(version("3.8.0\x1b[2J"), 0, `ok .* runs etcd 3.8.0\\x1b`)
	want(version("next"), 0, "unchecked +the version")
	want(func(s *pb.StatusResponse) error { s.DbSizeQuota = s.DbSize * 100 / 85; return nil }, 0,
		"warning +the database .* 85% of its quota; compact")
	want(func(s *pb.StatusResponse) error { s.DbSize, s.DbSizeQuota = 1900<<20, 0; return nil }, 0,
		"unchecked +the quota", "warning +the database .* 92% of the default quota")
	want(func(*pb.StatusResponse) error { return rpctypes.ErrGRPCPermissionDenied }, 0,
		"unchecked +the version, alarms and quota", "ok +the cluster's ID", "ok +a lock")
}

// grpc-proxy passes a status on, but answers for the members itself: with its own address, no ID and no header.
func TestCheckThroughAProxyDoesNotAskForTheProxysAddress(t *testing.T) {
	t.Parallel()
	var rootOnly atomic.Bool
	proxy := etcdtest.New(t, editReplies(func(_, reply any, err error) (any, error) {
		if _, ok := reply.(*pb.StatusResponse); ok && rootOnly.Load() {
			return nil, rpctypes.ErrGRPCPermissionDenied
		}
		if list, ok := reply.(*pb.MemberListResponse); ok && err == nil {
			reply = &pb.MemberListResponse{Members: []*pb.Member{{Name: "proxy", ClientURLs: list.Members[0].ClientURLs}}}
		}
		return reply, err
	}))
	for _, denied := range []bool{false, true} {
		rootOnly.Store(denied)
		findings := start(t, proxy.Endpoints(), "check").wantFindings(0, "unchecked +the members: a proxy", "ok +a lock")
		if strings.Contains(findings, "add it to the endpoints") {
			t.Errorf("want no advice on the endpoints:\n%s", findings)
		}
	}
}

// grpc-proxy cancels the keepalive of a user with a password, and so nothing could renew the lock.
func TestCheckAndRunAgreeOnAPasswordBehindAProxy(t *testing.T) {
	t.Parallel()
	proxy := withPasswords(t, etcdtest.WithConfig(func(c *embed.Config) {
		c.GRPCAdditionalServerOptions = append(c.GRPCAdditionalServerOptions, grpc.ChainStreamInterceptor(
			func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
				if strings.HasSuffix(info.FullMethod, "/LeaseKeepAlive") {
					return context.Canceled
				}
				return handle(server, stream)
			}))
	}))
	start(t, proxy.Endpoints(), "check", "--user", "alice:"+password).wantFindings(exitUnfit, "FAIL .*grpc-proxy")
	start(t, proxy.Endpoints(), "run", "--user", "alice:"+password, "x", "true").wantExit(exitOther, "grpc-proxy")
}

func TestCheckWarnsOfCompactionThatStoppedLongAgo(t *testing.T) {
	t.Parallel()
	server := etcdtest.New(t, editReplies(func(request, reply any, err error) (any, error) {
		get, ok := request.(*pb.RangeRequest)
		switch {
		case !ok || string(get.Key) != "/etcdlock/":
			return reply, err
		case get.Revision > 0 && get.Revision < 1000:
			return nil, rpctypes.ErrGRPCCompacted
		}
		return &pb.RangeResponse{Header: &pb.ResponseHeader{Revision: 6_000_000}}, nil
	}))
	start(t, server.Endpoints(), "check").wantFindings(0, "warning +history is not being compacted.* 1000000 to 6000000")
}

func TestCheckFailsAnAlarm(t *testing.T) {
	t.Parallel()
	for alarm, remedy := range map[pb.AlarmType]string{pb.AlarmType_NOSPACE: "defragment", pb.AlarmType_CORRUPT: "replace"} {
		server := etcdtest.New(t)
		_, err := pb.NewMaintenanceClient(server.Client().ActiveConnection()).Alarm(patiently(t),
			&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: 1, Alarm: alarm}, grpc.WaitForReady(true))
		check(t, err)
		start(t, server.Endpoints(), "check").wantFindings(exitUnfit, fmt.Sprintf("FAIL .*%v.*%s.*disarm", alarm, remedy))
	}
}

func TestCheckFailsWithoutPermissionOnThePrefix(t *testing.T) {
	t.Parallel()
	secured := withPasswords(t)
	root := secured.NewClient(func(c *clientv3.Config) { c.Username, c.Password = "root", password })
	_, err := root.RoleGrantPermission(patiently(t), "alice", "/read/", "/read0", clientv3.PermissionType(clientv3.PermRead))
	check(t, err)
	_, err = root.RoleGrantPermission(patiently(t), "alice", "/shards/0", "/shards/2",
		clientv3.PermissionType(clientv3.PermReadWrite))
	check(t, err)
	start(t, secured.Endpoints(), "check", "--user", "alice:"+password).wantFindings(0, "ok +a lock")
	for _, prefix := range []string{"/other", "/read", "/shards"} {
		start(t, secured.Endpoints(), "check", "--user", "alice:"+password, "--prefix", prefix).wantFindings(exitUnfit,
			"FAIL +no permission on "+prefix+"/.*grant-permission", "unchecked +the speed of writes")
	}
	start(t, secured.Endpoints(), "check").wantFindings(exitUnfit, "FAIL +no permission.*--user")
	start(t, secured.Endpoints(), "check", "--user", "alice:wrong").wantFindings(exitUnfit, "FAIL .*invalid user ID")
}

func TestCheckWarnsOfSlowWritesAndSaysWhatItCouldNotReach(t *testing.T) {
	t.Parallel()
	slow := cluster.Link()
	slow.Delay(150 * time.Millisecond)
	away := start(t, []string{refusingAddress(t)}, "check")
	start(t, slow.Endpoints(), "check").wantFindings(0, "warning +a write takes .*slow")
	away.wantFindings(exitUnavailable, "unchecked .*connection refused", "unchecked +everything else")
}
