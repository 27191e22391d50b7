//go:build linux || darwin

package main

import (
	"context"
	encoding "encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
)

// asCommand, in the environment, makes the test binary run main with the stub for a resolver. Nothing outside a
// process can change its resolver, short of the machine's own files.
const asCommand = "TEST_AS_COMMAND"

// stubResolver answers in memory. The domain SERVICE.PORT.test has one SRV record, for that service and port, whose
// target member.test is 127.0.0.1.
var stubResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
	client, server := net.Pipe()
	go answerDNS(server)
	return client, nil
}}

var srvName = regexp.MustCompile(`^_([a-z-]+)\._tcp\.([a-z-]+)\.(\d+)\.test\.$`)

func answerDNS(conn net.Conn) {
	defer conn.Close()
	packet := make([]byte, 1500)
	n, _ := io.ReadAtLeast(conn, packet, 3)
	var m dnsmessage.Message
	if n < 3 || m.Unpack(packet[2:n]) != nil { // The first two bytes are the length.
		return
	}
	question := m.Questions[0]
	m.Response, m.Authoritative, m.Additionals = true, true, nil
	header := dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class}
	switch match := srvName.FindStringSubmatch(question.Name.String()); {
	case match != nil && match[1] == match[2]:
		port, _ := strconv.ParseUint(match[3], 10, 16)
		m.Answers = []dnsmessage.Resource{{Header: header,
			Body: &dnsmessage.SRVResource{Port: uint16(port), Target: dnsmessage.MustNewName("member.test.")}}}
	case question.Name.String() != "member.test.":
		m.RCode = dnsmessage.RCodeNameError
	case question.Type == dnsmessage.TypeA:
		m.Answers = []dnsmessage.Resource{{Header: header, Body: &dnsmessage.AResource{A: [4]byte{127, 0, 0, 1}}}}
	}
	reply, _ := m.Pack()
	_, _ = conn.Write(append(encoding.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
}

func domainOf(t *testing.T, service, endpoint string) string {
	u, err := url.Parse(endpoint)
	check(t, err)
	return fmt.Sprintf("%s.%s.test", service, u.Port())
}

func TestEndpointsAreDiscoveredInDNS(t *testing.T) {
	t.Parallel()
	cert, key := selfSigned(t)
	secure := domainOf(t, "etcd-client-ssl", withTLS(t, cert, key).Endpoints()[0])
	plain, named := domainOf(t, "etcd-client", cluster.Endpoints()[0]), domainOf(t, "etcd-client-eu", cluster.Endpoints()[0])
	self, err := os.Executable()
	check(t, err)
	for _, test := range []struct {
		env, flags string
		code       int
		pattern    string
	}{
		{"ETCDCTL_DISCOVERY_SRV=" + plain, "", 0, ""},
		{"", "-d " + named + " --discovery-srv-name eu", 0, ""},
		{"ETCDCTL_INSECURE_DISCOVERY=false", "--cacert " + cert + " -d " + secure, 0, ""},
		{"ETCDCTL_DISCOVERY_SRV=none.test", "--endpoints " + cluster.Endpoints()[0], 0, ""},
		{"ETCDCTL_DISCOVERY_SRV=none.test", "", exitUnavailable, `none.test \(--discovery-srv\): .*no such host`},
		{"ETCDCTL_DISCOVERY_SRV=none.test", "--dial-timeout 1.5", exitUnavailable, "no such host"},
	} {
		env := append(environment([]string{refusingAddress(t)}), strings.Fields(asCommand+"=1 "+test.env)...)
		startCommand(t, env, self, strings.Fields("status x "+test.flags)...).wantExit(test.code, test.pattern)
	}
}

// This dials nothing, since the default endpoint is not ours.
func TestDiscoveryNeverFallsBackToTheDefaultEndpoint(t *testing.T) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "ETCDCTL_") {
			t.Setenv(name, "")
		}
	}
	for flags, want := range map[string][]string{
		"":                      {"127.0.0.1:2379"},
		"-d etcd-client.7.test": {"http://member.test.:7"},
		"-d none.test":          nil,
		"-d etcd-client.7.test --insecure-discovery=false":                 nil,
		"-d etcd-client.7.test --insecure-discovery=false --endpoints a:1": {"a:1"},
	} {
		set := pflag.NewFlagSet("", pflag.ContinueOnError)
		etcd := connect.AddFlags(set)
		check(t, set.Parse(strings.Fields(flags)))
		check(t, etcd.Load(nil))
		got, err := etcd.Endpoints(t.Context())
		if !slices.Equal(got, want) || errors.Is(err, etcdlock.ErrUnavailable) != (want == nil) {
			t.Errorf("%q gave %q, %v; want %q", flags, got, err, want)
		}
	}
}
