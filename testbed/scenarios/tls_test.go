package scenarios

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// withTLS returns the settings of a cluster that serves https, and of its clients, which have no certificate.
func (ca identity) withTLS(t *testing.T, members int) cluster.Config {
	server, roots := ca.issue(t, "etcd"), x509.NewCertPool()
	roots.AddCert(ca.cert)
	return cluster.Config{Members: members, TLS: &tls.Config{RootCAs: roots}, Flags: []string{
		"--cert-file=" + server.certFile, "--key-file=" + server.keyFile,
	}}
}

// withClientCertificates is withTLS, where etcd requires a certificate, and the clients have one for user.
func (ca identity) withClientCertificates(t *testing.T, members int) cluster.Config {
	cfg := ca.withTLS(t, members)
	cfg.TLS.Certificates = certificates(ca.issue(t, user))
	cfg.Flags = append(cfg.Flags, "--client-cert-auth", "--trusted-ca-file="+ca.certFile)
	return cfg
}

func TestMutualTLSWorks(t *testing.T) {
	on(t, currentServers, newAuthority(t).withClientCertificates(t, 3), func(b *bed) {
		b.enableAuth() // the certificate's common name is the user
		useWholeAPI(b, b.config())

		locks := b.locks()
		held := b.acquireMany(locks, "held", holders)
		b.must(b.cluster.Kill(b.leader()))
		began := time.Now()

		stranger := b.config()
		stranger.TLS = stranger.TLS.Clone()
		stranger.TLS.Certificates = certificates(newAuthority(b.T).issue(b.T, user))
		_, err := b.locksOn(b.dial(stranger), etcdlock.Config{}).TryAcquire(b.ctx, "free")
		b.wantError("TryAcquire with another authority's certificate", err, etcdlock.ErrUnavailable)

		b.keep(pastTheLease-time.Since(began), held...)
		b.release(held...)
	})
}

// An identity is a certificate and its key, made for one test.
type identity struct {
	cert              *x509.Certificate
	key               *ecdsa.PrivateKey
	certFile, keyFile string
}

func newAuthority(t *testing.T) identity {
	return sign(t, &x509.Certificate{
		Subject: pkix.Name{CommonName: "authority"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}, nil)
}

func (ca identity) issue(t *testing.T, name string) identity {
	return sign(t, &x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, &ca)
}

func certificates(id identity) []tls.Certificate {
	return []tls.Certificate{{Certificate: [][]byte{id.cert.Raw}, PrivateKey: id.key}}
}

// sign completes a template with a new key. Without an issuer it signs itself.
func sign(t *testing.T, template *x509.Certificate, issuer *identity) identity {
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(err)
	if issuer == nil {
		issuer = &identity{cert: template, key: key}
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	certDER, err := x509.CreateCertificate(rand.Reader, template, issuer.cert, key.Public(), issuer.key)
	must(err)
	cert, err := x509.ParseCertificate(certDER)
	must(err)
	keyDER, err := x509.MarshalECPrivateKey(key)
	must(err)

	dir := t.TempDir()
	id := identity{cert: cert, key: key, certFile: filepath.Join(dir, "cert.pem"), keyFile: filepath.Join(dir, "key.pem")}
	must(os.WriteFile(id.certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}), 0o600))
	must(os.WriteFile(id.keyFile, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: keyDER}), 0o600))
	return id
}
