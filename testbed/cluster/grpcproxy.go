package cluster

import (
	"context"
	"net"
	"strings"
)

// StartGRPCProxy runs `etcd grpc-proxy` until Close, and returns its URL. The endpoints are the Cluster's, or those of
// a Link. A Cluster can have one proxy.
func (c *Cluster) StartGRPCProxy(ctx context.Context, endpoints []string, flags ...string) (string, error) {
	etcd, err := Build(ctx, Etcd, c.version(0))
	if err != nil {
		return "", err
	}
	address := c.ports.address(proxyPort)
	args := []string{
		"grpc-proxy", "start", "--endpoints=" + strings.Join(endpoints, ","), "--listen-addr=" + address,
		"--advertise-client-url=" + address, // the proxy dials this, and before 3.7 exits if nobody answers
	}
	proxy, err := startLogged(c.logPath("grpc-proxy"), c.members[0].dir, etcd, append(args, flags...), nil)
	if err != nil {
		return "", err
	}
	c.onClose(proxy.Kill)
	return "http://" + address, poll(ctx, func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}
