package connect

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"

	"go.etcd.io/etcd/client/pkg/v3/srv"
)

const defaultEndpoint = "127.0.0.1:2379"

func (f *Flags) loadEndpoints() error {
	var endpoints []string
	for entry := range strings.SplitSeq(strings.ReplaceAll(strings.Join(f.endpoints, ","), "\n", ","), ",") {
		switch entry = strings.Trim(strings.TrimSpace(entry), `"`); { // etcdctl reads the list as CSV, with its quotes.
		case strings.HasPrefix(entry, "unix:"), strings.HasPrefix(entry, "unixs:"): // A path may have any character.
			endpoints = append(endpoints, entry)
		case strings.Contains(entry, "@"):
			return usage("an endpoint cannot carry a user or a password; use --user")
		default:
			endpoints = append(endpoints, strings.Fields(entry)...)
		}
	}
	if f.endpoints = endpoints; len(endpoints) == 0 {
		return usage("--endpoints is empty")
	}
	// As in etcdctl discovery beats the endpoints, but here only a flag beats a flag.
	if f.set.Changed("endpoints") && !f.set.Changed("discovery-srv") {
		f.domain = ""
	}
	f.domain = strings.TrimSpace(f.domain)
	if !f.insecureDiscovery {
		f.tls.ServerName = f.domain
	}
	return nil
}

// Endpoints returns etcd's addresses: from DNS, if there is a domain.
func (f *Flags) Endpoints(ctx context.Context) ([]string, error) {
	if f.domain == "" {
		return f.endpoints, nil
	}
	found, err := f.lookUp(ctx)
	if err != nil {
		return nil, &UnreachableError{f.domain + " (--discovery-srv)", err.Error()}
	}
	if !f.insecureDiscovery {
		found = slices.DeleteFunc(found, func(endpoint string) bool { return strings.HasPrefix(endpoint, "http://") })
	}
	switch {
	case len(found) > 0:
		return found, nil
	case f.set.Changed("endpoints") || os.Getenv("ETCDCTL_ENDPOINTS") != "":
		return f.endpoints, nil
	}
	// etcdctl would go on to the default endpoint, but a local etcd's locks exclude nobody on the other hosts.
	return nil, &UnreachableError{f.domain + " (--discovery-srv)", "it has no SRV record for TLS (--insecure-discovery)"}
}

// lookUp is srv.GetClient, which takes no context.
func (f *Flags) lookUp(ctx context.Context) ([]string, error) {
	var found *srv.SRVClients
	done := make(chan error, 1)
	go func() {
		var err error
		found, err = srv.GetClient("etcd-client", f.domain, f.service)
		done <- err
	}()
	select {
	case err := <-done:
		if err != nil {
			return nil, err
		}
		return found.Endpoints, nil
	case <-ctx.Done():
		return nil, errors.New("no answer from DNS")
	}
}
