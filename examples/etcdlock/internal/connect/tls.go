package connect

import (
	"context"
	"crypto/tls"
	"net"
	"strings"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// transport follows the etcd client's rule, by which the first endpoint's scheme decides for all.
func (f *Flags) transport(first string, config *tls.Config) credentials.TransportCredentials {
	switch scheme, _, _ := strings.Cut(first, ":"); {
	case strings.EqualFold(scheme, "http") && strings.Contains(first, "://"):
	case strings.EqualFold(scheme, "https"), scheme == "unixs", config != nil:
		return rereading{credentials.NewTLS(config), f}
	}
	return insecure.NewCredentials()
}

// rereading reads the files anew for each connection, since a standby can outlive a CA. The etcd client does that
// for the client's certificate alone.
type rereading struct {
	credentials.TransportCredentials
	flags *Flags
}

func (r rereading) ClientHandshake(ctx context.Context, authority string, conn net.Conn,
) (net.Conn, credentials.AuthInfo, error) {
	current := r.TransportCredentials // Files that are half written, or gone, must not cost a holder its lock.
	if config, err := r.flags.config(); err == nil {
		current = credentials.NewTLS(config.TLS)
	}
	return current.ClientHandshake(ctx, authority, conn)
}

func (r rereading) Clone() credentials.TransportCredentials { return r }
