//go:build linux || darwin

package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/etcdtest"
)

// refusingAddress is the local end of a connection: a port that refuses, and that no other test can be given meanwhile.
func refusingAddress(t *testing.T) string {
	conn, err := net.Dial("tcp", strings.TrimPrefix(cluster.Endpoints()[0], "http://"))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn.LocalAddr().String()
}

func TestAnUnreachableEtcdIsNamed(t *testing.T) {
	t.Parallel()
	closed, silent := []string{refusingAddress(t)}, cluster.Link()
	silent.Cut()

	refused := "unreachable at " + regexp.QuoteMeta(closed[0]) + ": .*connection refused"
	for p, pattern := range map[*invocation]string{
		start(t, closed, "run", "x", "true"):                             refused,
		start(t, closed, "run", "-w", "0.1", "-E", "0", "x", "true"):     refused,
		start(t, closed, "list", "--user", "alice:secret"):               refused,
		start(t, closed, "release", "--holder", "me", "x", "5"):          refused,
		start(t, silent.Endpoints(), "status", "x"):                      regexp.QuoteMeta(silent.Endpoints()[0]),
		start(t, silent.Endpoints(), "run", "-n", unique("cut"), "true"): "no answer",
	} {
		p.wantExit(exitUnavailable, pattern)
	}
}

// The outage has to begin well before the wait ends, so this test runs alone.
func TestAWaitThatEndsInAnOutageIsNotReportedAsHeld(t *testing.T) {
	c, link := newConsole(t), cluster.Link()
	rival(t, c.name)
	// The wait ends before any request has had its 5 s.
	c.do("etcdlock run --endpoints "+link.Endpoints()[0]+" -w 5 -E 0 $N true\n", "waiting for")
	link.Cut()
	c.do("", prompt)
	c.wantCode("69")
}

// etcd has only a second or two more than the link takes to answer, so this test runs alone.
func TestAShortWaitOnASlowLinkIsNotReportedAsAnOutage(t *testing.T) {
	name, link := unique("slow"), cluster.Link()
	rival(t, name)
	link.Delay(1200 * time.Millisecond)
	var waits []*invocation
	for _, wait := range []string{"4", "5", "6"} { // One ends just after the first answer, which takes a few round trips.
		waits = append(waits, start(t, link.Endpoints(), "run", "-w", wait, name, "true"))
	}
	for _, p := range waits {
		p.wantExit(exitHeld, "held")
	}
}

// selfSigned writes a certificate that is good as its own CA, as a server on loopback and as a client.
func selfSigned(t *testing.T) (certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: unique("cert")}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		DNSNames: []string{"member.test"}, IsCA: true, BasicConstraintsValid: true,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	check(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	certFile, keyFile = filepath.Join(t.TempDir(), "cert.pem"), filepath.Join(t.TempDir(), "key.pem")
	check(t, os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600))
	check(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600))
	return certFile, keyFile
}

func TestMutualTLSWorksAndItsFailuresNameTheCause(t *testing.T) {
	t.Parallel()
	serverCert, serverKey := selfSigned(t)
	cert, key := selfSigned(t)
	https := etcdtest.New(t, etcdtest.WithConfig(func(c *embed.Config) {
		c.ClientTLSInfo = transport.TLSInfo{CertFile: serverCert, KeyFile: serverKey, TrustedCAFile: cert, ClientCertAuth: true}
	})).Endpoints()
	bare := []string{strings.TrimPrefix(https[0], "https://")}

	failures := map[*invocation]string{
		start(t, https, "list", "--cacert", cert, "--cert", cert, "--key", key): "certificate signed by unknown authority",
		start(t, https, "run", "--cacert", serverCert, "x", "true"):             "certificate required|--cert",
		start(t, bare, "list"): "TLS",
	}
	start(t, https, "run", "--cacert", serverCert, "--cert", cert, "--key", key, "x", "true").wantExit(0, "")
	env := append(environment(bare), "ETCDCTL_CACERT="+serverCert, "ETCDCTL_CERT="+cert, "ETCDCTL_KEY="+key)
	startCommand(t, env, binary, "run", "x", "true").wantExit(0, "")
	start(t, https, "list", "--cert", cert, "--key", serverKey).wantExit(exitUsage, "does not match")
	for p, pattern := range failures {
		p.wantExit(exitUnavailable, pattern)
	}
}

const password = "hunter2:b"

// withPasswords starts an etcd on which alice may use the default prefix.
func withPasswords(t *testing.T, opts ...etcdtest.Option) *etcdtest.Cluster {
	cheapLogins := etcdtest.WithConfig(func(c *embed.Config) { c.BcryptCost = uint(bcrypt.MinCost) })
	secured := etcdtest.New(t, append(opts, cheapLogins)...)
	admin, ctx := secured.Client(), patiently(t)
	done := func(_ any, err error) { t.Helper(); check(t, err) }
	for _, user := range []string{"root", "alice"} {
		done(admin.UserAdd(ctx, user, password))
		done(admin.RoleAdd(ctx, user))
		done(admin.UserGrantRole(ctx, user, user))
	}
	done(admin.RoleGrantPermission(ctx, "alice", "/etcdlock/", "/etcdlock0", clientv3.PermissionType(clientv3.PermReadWrite)))
	done(admin.UserAddWithOptions(ctx, "certified", "", &clientv3.UserAddOptions{NoPassword: true}))
	done(admin.AuthEnable(ctx))
	return secured
}

// beforeLogin has etcd call delay with the number of each login, from 1, before it answers.
func beforeLogin(logins *atomic.Int64, delay func(ctx context.Context, n int64)) etcdtest.Option {
	return etcdtest.WithConfig(func(c *embed.Config) {
		c.GRPCAdditionalServerOptions = append(c.GRPCAdditionalServerOptions, grpc.ChainUnaryInterceptor(
			func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
				if _, ok := request.(*pb.AuthenticateRequest); ok {
					delay(ctx, logins.Add(1))
				}
				return handle(ctx, request)
			}))
	})
}

func TestTwoLoginsThatHangGetAThird(t *testing.T) {
	t.Parallel()
	secured := withPasswords(t, beforeLogin(new(atomic.Int64), func(ctx context.Context, n int64) {
		if n <= 2 {
			<-ctx.Done()
		}
	}))
	start(t, secured.Endpoints(), "list", "--user", "alice:"+password).wantExit(0, "")
}

func TestSlowLoginsAreWaitedForAndFew(t *testing.T) {
	t.Parallel()
	var logins atomic.Int64
	secured := withPasswords(t, beforeLogin(&logins, func(ctx context.Context, _ int64) {
		select {
		case <-time.After(7 * time.Second): // as behind a burst of other logins
		case <-ctx.Done():
		}
	}))
	start(t, secured.Endpoints(), "list", "--user", "alice:"+password).wantExit(0, "")
	if n := logins.Load(); n > 3 {
		t.Fatalf("%d logins; want 3 at most", n)
	}
}

func TestASignalEndsALogin(t *testing.T) {
	t.Parallel()
	link := cluster.Link()
	link.HoldRequests()
	p := start(t, link.Endpoints(), "run", "--user", "alice:"+password, "x", "true")
	link.WaitCaught(1)
	p.signal(syscall.SIGTERM)
	p.wantExit(128+int(syscall.SIGTERM), "")
}

func TestALoginThatFailsInPassingIsMadeAgain(t *testing.T) {
	t.Parallel()
	link := withPasswords(t).Link()
	link.LoseReplies()
	p := start(t, link.Endpoints(), "run", "--user", "alice:"+password, "x", "true")
	link.WaitCaught(1)
	link.Heal()
	p.wantExit(0, "")
}

func TestAPasswordWorksAndIsNeverPrinted(t *testing.T) {
	t.Parallel()
	secured := withPasswords(t)
	for _, test := range []struct {
		env, flags string
		code       int
		pattern    string
	}{
		{"", "--user alice:" + password, 0, ""},
		{"", "--user alice --password " + password, 0, ""},
		{"ETCDCTL_USER=alice:" + password, "", 0, ""},
		{"ETCDCTL_USER=alice ETCDCTL_PASSWORD=" + password, "", 0, ""},
		{"ETCDCTL_PASSWORD=" + password, "--user alice", 0, ""},
		{"ETCDCTL_PASSWORD=stale", "--user alice:" + password, 0, ""},
		{"ETCDCTL_USER=alice:stale", "--password " + password, 0, ""},
		{"", "--user alice:hunter2", exitDenied, "invalid user ID or password"},
		{"", "--user alice:hunter2 --password hunter2", exitDenied, "invalid user ID or password"},
		{"", "--user certified:hunter2", exitDenied, "no password user"},
		{"", "--prefix /other --user alice:" + password, exitDenied, "permission denied"},
		{"", "", exitDenied, "--user"},
	} {
		env := append(environment(secured.Endpoints()), strings.Fields(test.env)...)
		p := startCommand(t, env, binary, strings.Fields("run "+test.flags+" x true")...)
		p.wantExit(test.code, test.pattern)
		if strings.Contains(p.stderr(), "hunter2") {
			t.Errorf("%+v printed the password: %s", test, p.stderr())
		}
	}

	c := newConsole(t)
	c.do("etcdlock status --user alice --endpoints "+secured.Endpoints()[0]+" x\n", "Password: ")
	c.do(password+"\n", "x is free")
}

func TestAPasswordDoesNoHarmWhereEtcdAsksForNone(t *testing.T) {
	t.Parallel()
	start(t, cluster.Endpoints(), "run", "--user", "alice:"+password, unique("open"), "true").wantExit(0, "")
}
