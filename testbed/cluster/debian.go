package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// fetchFromDebian writes the server of Debian's etcd-server package to path. It keeps apt's state in a folder of its
// own and only unpacks the package, so it needs no root and starts no system service.
func fetchFromDebian(ctx context.Context, version Version, path string) (err error) {
	dir, err := os.MkdirTemp(filepath.Dir(path), "apt-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := os.MkdirAll(filepath.Join(dir, "lists", "partial"), 0o755); err != nil {
		return err
	}
	apt := func(args ...string) error {
		own := []string{"-o", "Dir::State::Lists=" + filepath.Join(dir, "lists"), "-o", "Dir::Cache=" + dir}
		return runIn(ctx, dir, "apt-get", append(own, args...)...)
	}
	if err := apt("update"); err != nil {
		return err
	}
	// Debian's own revision is left open, since the archive drops a revision when it has a newer one.
	if err := apt("download", "etcd-server="+strings.TrimPrefix(string(version), "v")+"-*"); err != nil {
		return fmt.Errorf("etcd %s is in Debian 12: %w", version, err)
	}
	packages, err := filepath.Glob(filepath.Join(dir, "*.deb"))
	if len(packages) != 1 {
		return errors.Join(fmt.Errorf("apt-get left %q, want one package", packages), err)
	}
	if err := runIn(ctx, dir, "dpkg-deb", "--extract", packages[0], "unpacked"); err != nil {
		return err
	}
	return os.Rename(filepath.Join(dir, "unpacked", "usr", "bin", "etcd"), path)
}
