//go:build linux || darwin

package main

import (
	"bytes"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock/etcdtest"
)

func withTLS(t *testing.T, cert, key string) *etcdtest.Cluster {
	return etcdtest.New(t, etcdtest.WithConfig(func(c *embed.Config) {
		c.ClientTLSInfo = transport.TLSInfo{CertFile: cert, KeyFile: key}
	}))
}

func TestWithoutInsecureTransportNoPasswordGoesInTheClear(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	env := append(environment([]string{listener.Addr().String()}), "ETCDCTL_INSECURE_TRANSPORT=false")
	p := startCommand(t, env, binary, "list", "--user", "alice:"+password)
	check(t, listener.(*net.TCPListener).SetDeadline(time.Now().Add(patient)))
	conn, err := listener.Accept()
	check(t, err)
	defer conn.Close()
	first := make([]byte, 2)
	_, err = io.ReadFull(conn, first)
	check(t, err)
	if !bytes.Equal(first, []byte{22, 3}) {
		t.Errorf("the connection began with %q; want a TLS handshake", first)
	}
	p.wantExit(exitUnavailable, "unreachable")
}

func TestTheServerIsVerifiedUnlessThatIsTurnedOff(t *testing.T) {
	t.Parallel()
	cert, key := selfSigned(t)
	bare := []string{strings.TrimPrefix(withTLS(t, cert, key).Endpoints()[0], "https://")}
	unverified := start(t, bare, "list", "--insecure-transport=false")
	startCommand(t, append(environment(bare), "ETCDCTL_INSECURE_SKIP_TLS_VERIFY=true"), binary, "list").wantExit(0, "")
	// As in etcdctl, a scheme has the last word.
	start(t, cluster.Endpoints(), "status", "--insecure-transport=false", "--cacert", cert, "x").wantExit(0, "")
	unverified.wantExit(exitUnavailable, "certificate")
}

func TestEveryLineOfTheEndpointsIsUsed(t *testing.T) {
	t.Parallel()
	for _, separator := range []string{"\n", ",\n  ", "\r\n", " "} {
		member := cluster.Endpoints()[0] // It has two spellings, so that most of the list leads to it.
		list := refusingAddress(t) + separator + member + separator + strings.TrimPrefix(member, "http://") + separator
		start(t, []string{list}, "status", "x").wantExit(0, "")
		start(t, []string{refusingAddress(t)}, "status", "--endpoints", list, "x").wantExit(0, "")
	}
}

func TestAJWTStandsInForALogin(t *testing.T) {
	t.Parallel()
	cert, key := selfSigned(t)
	secured := withPasswords(t, etcdtest.WithConfig(func(c *embed.Config) {
		c.AuthToken = "jwt,sign-method=ES256,pub-key=" + cert + ",priv-key=" + key
	}))
	login, err := secured.Client().Authenticate(patiently(t), "alice", password)
	check(t, err)
	env := append(environment(secured.Endpoints()), "ETCDCTL_AUTH_JWT_TOKEN="+login.Token+"\n", "ETCDCTL_USER=nobody:x")
	// The job lives only if the renewals carry the token too.
	startCommand(t, env, binary, "run", "--ttl", "5", "x", "sleep", "5").wantExit(0, "")
	startCommand(t, env, binary, "list", "--user", "alice:wrong").wantExit(exitDenied, "invalid user ID or password")
	startCommand(t, env, binary, "list", "--auth-jwt-token", "wrong").wantExit(exitDenied, "invalid auth token")
	wrapped := login.Token[:40] + "\n" + login.Token[40:]
	startCommand(t, env, binary, "list", "--auth-jwt-token", wrapped).wantExit(exitUsage, "has a line break")

	root := secured.NewClient(func(c *clientv3.Config) { c.Username, c.Password = "root", password })
	_, err = root.RoleAdd(patiently(t), "outdates-every-token")
	check(t, err)
	startCommand(t, env, binary, "list").wantExit(exitDenied, "revision of auth store is old")
}

func TestALongTimeoutWaitsForEtcdAtTheStart(t *testing.T) {
	t.Parallel()
	open, secured := etcdtest.New(t), withPasswords(t)
	open.StopMember(0)
	secured.StopMember(0)
	patientOnes := []*invocation{
		start(t, open.Endpoints(), "run", "-n", "--dial-timeout", "1m", "x", "true"),
		start(t, open.Endpoints(), "list", "--command-timeout", "1m"),
		start(t, secured.Endpoints(), "list", "--dial-timeout", "1m", "--user", "alice:"+password),
	}
	start(t, open.Endpoints(), "list", "--dial-timeout", "7s").wantExit(exitUnavailable, "unreachable")
	open.RestartMember(0)
	secured.RestartMember(0)
	for _, p := range patientOnes {
		p.wantExit(0, "")
	}
}

func TestAShortTimeoutGivesUpButNeverBoundsAJob(t *testing.T) {
	t.Parallel()
	slow := cluster.Link()
	slow.Delay(time.Second)
	byDefault := start(t, slow.Endpoints(), "status", "x")
	for _, flags := range []string{"--dial-timeout 0.5", "--command-timeout 500ms", "--dial-timeout 0.5 --user a:b",
		"--dial-timeout 30 --command-timeout 0.5"} {
		start(t, slow.Endpoints(), strings.Fields("status x "+flags)...).wantExit(exitUnavailable, "no answer")
	}
	byDefault.wantExit(0, "")
	start(t, cluster.Endpoints(), "run", "--dial-timeout", "4", "--command-timeout", "1ms", unique("long"), "sleep", "5").
		wantExit(0, "run ignores --command-timeout")
}

func TestAStandbyOutlivesItsCA(t *testing.T) {
	t.Parallel()
	oldCert, oldKey := selfSigned(t)
	newCert, newKey := selfSigned(t)
	var rotated atomic.Bool
	server := etcdtest.New(t, etcdtest.WithConfig(func(c *embed.Config) {
		if c.ClientTLSInfo = (transport.TLSInfo{CertFile: oldCert, KeyFile: oldKey}); rotated.Load() {
			c.ClientTLSInfo = transport.TLSInfo{CertFile: newCert, KeyFile: newKey}
		}
	}))
	ca := t.TempDir() + "/ca.pem"
	check(t, os.Symlink(oldCert, ca))
	env := append(environment(server.Endpoints()), "ETCDCTL_CACERT="+ca)
	token := startCommand(t, env, binary, "acquire", "--holder", "first", "--ttl", "10m", "x").line()
	standby := startCommand(t, env, binary, "run", "--verbose", "x", "true")
	standby.wantLine(`etcdlock: waiting for "x", held by "first" with token ` + token)

	rotated.Store(true)
	server.RestartMember(0)
	eventually(t, "the standby to say why", func() bool { return strings.Contains(standby.stderr(), "unknown authority") })
	check(t, os.Remove(ca))
	check(t, os.Symlink(newCert, ca))
	startCommand(t, env, binary, "release", "--force", "x", token).wantExit(0, "")
	if code := standby.wait(); code != 0 {
		t.Errorf("exit %d with %q; want the job to run", code, standby.stderr())
	}
}
