package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/etcdlock/etcdlock/internal/link"
)

type member struct {
	name, dir, log             string
	clientAddress, peerAddress string
	peerURL                    string // where the others look for it

	version    Version
	process    *Process // nil while down
	supervisor *Process // of its disk; nil while down, or without Config.Slowable
	frozen     bool
	isolated   bool
	stray      bool        // it is a cluster of its own
	forced     bool        // it runs with --force-new-cluster
	routes     link.Routes // from every Link
}

func (c *Cluster) addMember(i int) error {
	name := fmt.Sprintf("m%d", i)
	m := &member{
		name:          name,
		dir:           filepath.Join(c.dir, name),
		log:           c.logPath(name),
		clientAddress: c.ports.address(2 * i),
		peerAddress:   c.ports.address(2*i + 1),
		version:       c.cfg.Version,
	}
	m.peerURL = "http://" + m.peerAddress
	c.members = append(c.members, m)
	if err := os.Mkdir(m.dir, 0o700); err != nil {
		return err
	}
	return m.setDelay(0)
}

// Kill ends a member with SIGKILL. Its data stays.
func (c *Cluster) Kill(i int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.members[i].end((*Process).Kill)
}

// Stop shuts a member down as an operator would, which lets a leader hand over first.
func (c *Cluster) Stop(i int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.members[i].frozen {
		return fmt.Errorf("member %d is frozen", i)
	}
	return c.members[i].end((*Process).Stop)
}

// Restart starts a member on its old data and ports, killing it first if it runs. It does not wait for the member to
// serve, which takes a quorum: see WaitReady.
func (c *Cluster) Restart(ctx context.Context, i int) error { return c.RestartAs(ctx, i, c.version(i)) }

// RestartAs is Restart on another Version.
func (c *Cluster) RestartAs(ctx context.Context, i int, version Version) error {
	etcd, err := Build(ctx, Etcd, version)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return errClosed
	}
	m := c.members[i]
	if err := m.end((*Process).Kill); err != nil {
		return err
	}
	args := append(c.identityFlags(m),
		"--listen-peer-urls=http://"+m.peerAddress,
		"--listen-client-urls="+c.clientURL(m.clientAddress),
		"--advertise-client-urls="+c.clientURL(m.clientAddress),
	)
	if m.forced {
		args = append(args, "--force-new-cluster")
	}
	m.version = version
	for _, route := range m.routes {
		route.Open()
	}
	var prepare func() error
	if c.cfg.Slowable {
		prepare = m.superviseDisk
	}
	m.process, err = startLogged(m.log, m.dir, etcd, append(args, c.cfg.Flags...), prepare)
	return err
}

// Wipe kills a member and deletes its data. Restart all members after that, and they are an empty cluster with the old
// ID.
func (c *Cluster) Wipe(i int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.members[i]
	return errors.Join(m.end((*Process).Kill), os.RemoveAll(m.dataDir()))
}

// Stray wipes a member, and returns once it serves at its old address as a cluster of its own. It stays one for good,
// and WaitReady and Leader pass it over.
func (c *Cluster) Stray(ctx context.Context, i int) error {
	if err := c.Wipe(i); err != nil {
		return err
	}
	c.mu.Lock()
	c.members[i].stray = true
	c.mu.Unlock()
	return c.restartAlone(ctx, i)
}

// ForceNewCluster is Stray, except that the member keeps its data and so the cluster's ID, by --force-new-cluster. It
// listens for peers on another port: the other members would exit if it told them that it has removed them.
func (c *Cluster) ForceNewCluster(ctx context.Context, i int) error {
	if err := c.Stop(i); err != nil {
		return err
	}
	c.mu.Lock()
	m := c.members[i]
	m.stray, m.forced, m.peerAddress = true, true, c.ports.address(firstSparePeerPort+i)
	c.mu.Unlock()
	return c.restartAlone(ctx, i)
}

func (c *Cluster) restartAlone(ctx context.Context, i int) error {
	if err := c.Restart(ctx, i); err != nil {
		return err
	}
	return poll(ctx, func(ctx context.Context) error {
		_, err := c.get(ctx, i, "/health")
		return err
	})
}

// Freeze stops a member with SIGSTOP: its connections stay open, and nothing answers.
func (c *Cluster) Freeze(i int) error { return c.setFrozen(i, true, (*Process).Freeze) }

// Resume undoes Freeze.
func (c *Cluster) Resume(i int) error { return c.setFrozen(i, false, (*Process).Resume) }

func (c *Cluster) setFrozen(i int, frozen bool, signal func(*Process) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.members[i]
	if m.process == nil {
		return fmt.Errorf("member %d is down", i)
	}
	m.frozen = frozen
	return signal(m.process)
}

func (c *Cluster) version(i int) Version {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.members[i].version
}

// identityFlags are those that etcd and etcdutl's restore have in common.
func (c *Cluster) identityFlags(m *member) []string {
	var peers []string
	for _, peer := range c.members {
		if peer == m || !m.stray {
			peers = append(peers, peer.name+"="+peer.peerURL)
		}
	}
	return []string{
		"--name=" + m.name,
		"--data-dir=" + m.dataDir(),
		"--initial-advertise-peer-urls=" + m.peerURL,
		"--initial-cluster=" + strings.Join(peers, ","),
	}
}

func (m *member) dataDir() string { return filepath.Join(m.dir, "data") }

func (m *member) end(how func(*Process) error) (err error) {
	if supervisor := m.supervisor; supervisor != nil {
		m.supervisor = nil
		defer func() { err = errors.Join(err, supervisor.Kill()) }() // last, since etcd syncs as it stops
	}
	p := m.process
	if p == nil {
		return nil
	}
	crash := m.crash()
	m.process, m.frozen = nil, false
	err = errors.Join(crash, how(p), p.Kill())
	for _, route := range m.routes {
		route.Shut()
	}
	return err
}

func (m *member) crash() error {
	if m.process == nil {
		return nil
	}
	select {
	case <-m.process.Done():
		return errors.Join(fmt.Errorf("member %s ended unasked: see %s", m.name, m.log), m.process.Err())
	default:
		return nil
	}
}

func startLogged(logPath, dir, program string, args []string, prepare func() error) (*Process, error) {
	log, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, log, log
	cmd.Env = []string{} // etcd would take settings from the user's ETCD_* variables
	return startProcess(cmd, prepare)
}
