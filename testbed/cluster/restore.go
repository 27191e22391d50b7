package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
)

// Snapshot returns a backup of the cluster, as `etcdctl snapshot save` would write it.
func (c *Cluster) Snapshot(ctx context.Context) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	stream, err := c.client.SnapshotWithVersion(ctx)
	if err != nil {
		return nil, err
	}
	defer stream.Snapshot.Close()
	return io.ReadAll(stream.Snapshot)
}

// Restore kills all members, replaces their data by `etcdutl snapshot restore` with the given flags, and starts them
// on their old ports. It returns when they serve.
func (c *Cluster) Restore(ctx context.Context, snapshot []byte, flags ...string) error {
	etcdutl, err := Build(ctx, Etcdutl, c.version(0))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for i := range c.members {
		if err := c.Kill(i); err != nil {
			return err
		}
	}
	for _, m := range c.members {
		file := filepath.Join(m.dir, "snapshot.db")
		if err := errors.Join(os.WriteFile(file, snapshot, 0o600), os.RemoveAll(m.dataDir())); err != nil {
			return err
		}
		args := append([]string{"snapshot", "restore", file}, c.identityFlags(m)...)
		if out, err := exec.CommandContext(ctx, etcdutl, append(args, flags...)...).CombinedOutput(); err != nil {
			return fmt.Errorf("restore %s: %w\n%s", m.name, err, out)
		}
	}
	for i := range c.members {
		if err := c.Restart(ctx, i); err != nil {
			return err
		}
	}
	return c.WaitReady(ctx)
}
