package etcdtest_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock/etcdtest"
)

func TestConfiguredLimitsApplyAcrossARestart(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t,
		etcdtest.WithConfig(func(cfg *embed.Config) { cfg.MaxTxnOps = 1 }),
		etcdtest.WithConfig(func(cfg *embed.Config) { cfg.QuotaBackendBytes = 256 << 10 }))
	cluster.RestartMember(0)
	etcd := cluster.NewClient(nil)
	_, err := etcd.Txn(patient(t)).Then(clientv3.OpGet("a"), clientv3.OpGet("b")).Commit()
	if !errors.Is(err, rpctypes.ErrTooManyOps) {
		t.Errorf("Txn returned %v; want too many operations", err)
	}
	if _, err := etcd.Put(patient(t), "k", strings.Repeat("x", 512<<10)); !errors.Is(err, rpctypes.ErrNoSpace) {
		t.Errorf("Put returned %v; want no space", err)
	}
}

// selfSigned writes the files "key" and "cert". The one certificate is the authority's, server's and client's.
func selfSigned(t *testing.T) (dir string, client *tls.Config) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	check(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})
	keyPEM := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})
	dir = t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "cert"), certPEM, 0o600))
	check(t, os.WriteFile(filepath.Join(dir, "key"), keyPEM, 0o600))

	client = &tls.Config{RootCAs: x509.NewCertPool()}
	client.Certificates = []tls.Certificate{{Certificate: [][]byte{certDER}, PrivateKey: key}}
	client.RootCAs.AppendCertsFromPEM(certPEM)
	return dir, client
}

func TestMutualTLSWorksThroughLinksAndRestarts(t *testing.T) {
	t.Parallel()
	dir, clientTLS := selfSigned(t)
	r := &recorder{TB: t}
	cluster := etcdtest.New(r, etcdtest.WithConfig(func(cfg *embed.Config) {
		info := &cfg.ClientTLSInfo
		info.CertFile, info.KeyFile = filepath.Join(dir, "cert"), filepath.Join(dir, "key")
		info.TrustedCAFile, info.ClientCertAuth = info.CertFile, true
	}))
	link := cluster.Link()
	etcd := link.NewClient(func(cfg *clientv3.Config) { cfg.TLS = clientTLS })
	putLeased(t, etcd, "k")
	wantHang(t, cluster.NewClient(func(cfg *clientv3.Config) { cfg.TLS = &tls.Config{RootCAs: clientTLS.RootCAs} }))

	link.Cut()
	wantHang(t, etcd)
	link.Heal()
	cluster.RestartMember(0)
	cluster.ExpireLease("k")
	wantValue(t, etcd, "k", "")

	r.want(t, "Client: the cluster uses TLS", func() { cluster.Client() })
	r.want(t, "LoseReplies: the cluster uses TLS", func() { link.LoseReplies() })
	r.want(t, "HoldRequests: the cluster uses TLS", func() { link.HoldRequests() })
}
