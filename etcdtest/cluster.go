package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
)

// patience bounds a wait. It is far above what any should take, because CI machines stall.
const patience = 30 * time.Second

const maxMembers = 7

// Option changes how a cluster starts.
type Option func(*options)

type options struct {
	members   int
	configure []func(*embed.Config)
}

// WithMembers sets the number of members, from 1 (the default) to 7. One member is ready in a fraction of a second. A
// larger cluster keeps etcd's election timeout of 1 s, and takes about that long to start.
func WithMembers(n int) Option { return func(o *options) { o.members = n } }

// WithConfig changes each member's configuration before it starts or restarts: the quota, MaxTxnOps, the auth
// settings, the logger. Setting ClientTLSInfo or ClientAutoTLS makes the endpoints https://127.0.0.1:port; reach them
// with [Cluster.NewClient]. Changes to the name, the directory and the client and peer URLs are ignored.
func WithConfig(configure func(*embed.Config)) Option {
	return func(o *options) { o.configure = append(o.configure, configure) }
}

// Cluster is a running etcd cluster. Its members are numbered from 0, in the order of [Cluster.Endpoints].
type Cluster struct {
	t       testing.TB // nil after Start
	dir     string
	members []*member
	client  *clientv3.Client // nil with TLS

	ctx    context.Context // ends when Close begins
	cancel context.CancelFunc

	// mu orders Close and all that starts, stops or reaches into a server: etcd panics on a closed backend.
	mu      sync.Mutex
	links   []*Link
	clients []*clientv3.Client
}

// New starts a cluster, waits until it serves, and closes it when the test ends.
func New(t testing.TB, opts ...Option) *Cluster {
	t.Helper()
	c, err := Start(opts...)
	if err != nil {
		t.Fatal(err)
	}
	c.t = t
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Error(err)
		}
	})
	return c
}

// Start is [New] for TestMain, examples and programs. The caller must Close the cluster, whose methods panic where
// they would have failed a test.
func Start(opts ...Option) (*Cluster, error) {
	o := options{members: 1}
	for _, opt := range opts {
		if opt != nil {
			opt(&o)
		}
	}
	if o.members < 1 || o.members > maxMembers {
		return nil, fmt.Errorf("etcdtest: %d members; want 1 to %d", o.members, maxMembers)
	}
	c := &Cluster{}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	if err := c.start(o); err != nil {
		return nil, errors.Join(fmt.Errorf("etcdtest: start: %w", err), c.Close())
	}
	return c, nil
}

func (c *Cluster) start(o options) (err error) {
	if c.dir, err = os.MkdirTemp("", "etcdtest-"); err != nil {
		return err
	}
	for i := range o.members {
		m, err := newMember(i, c.dir, o.configure)
		if err != nil {
			return err
		}
		c.members = append(c.members, m)
	}
	for _, m := range c.members {
		if err := m.start(c.members); err != nil {
			return err
		}
	}
	if err := c.awaitMembers(); err != nil {
		return err
	}
	c.client, err = c.defaultClient(c.Endpoints())
	return err
}

// Close closes the cluster's clients and links, stops its members and deletes their data. It may be called again.
func (c *Cluster) Close() error {
	c.cancel()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, client := range c.clients {
		_ = client.Close() // fails only if the test has closed it already
	}
	for _, l := range c.links {
		l.close()
	}
	c.clients, c.links = nil, nil
	var errs []error
	for _, m := range c.members {
		errs = append(errs, m.close())
	}
	if err := errors.Join(append(errs, os.RemoveAll(c.dir))...); err != nil {
		return fmt.Errorf("etcdtest: close: %w", err)
	}
	return nil
}

// Endpoints returns each member's client URL. A member keeps its URL when it restarts.
func (c *Cluster) Endpoints() []string {
	urls := make([]string, len(c.members))
	for i, m := range c.members {
		urls[i] = m.clientURL(m.clientFront.Addr())
	}
	return urls
}

// StopMember stops member i as a crash would: connections break, and a leader does not transfer its leadership. The
// member's data stays. Stopping a stopped member does nothing.
func (c *Cluster) StopMember(i int) {
	c.do("StopMember", func() error {
		if err := c.checkMember(i); err != nil {
			return err
		}
		return c.stopMember(i)
	})
}

// RestartMember starts member i on its old data, stopping it first if it runs. It waits until every running member
// serves, unless too few run for a quorum.
func (c *Cluster) RestartMember(i int) {
	c.do("RestartMember", func() error {
		if err := c.checkMember(i); err != nil {
			return err
		}
		if err := c.stopMember(i); err != nil {
			return err
		}
		if err := c.members[i].start(c.members); err != nil {
			return err
		}
		for _, l := range c.links {
			l.routes[i].Open()
		}
		return c.awaitMembers()
	})
}

// Leader returns the number of the member that leads, and waits if an election is under way. Without a quorum it
// fails and returns -1.
func (c *Cluster) Leader() int {
	leader := -1
	c.do("Leader", func() (err error) {
		leader, err = c.awaitLeader()
		return err
	})
	return leader
}

func (c *Cluster) stopMember(i int) error {
	for _, l := range c.links {
		l.routes[i].Shut()
	}
	return c.members[i].stop()
}

func (c *Cluster) checkMember(i int) error {
	if i < 0 || i >= len(c.members) {
		return fmt.Errorf("no member %d; want 0 to %d", i, len(c.members)-1)
	}
	return nil
}

func (c *Cluster) running() []*member {
	return slices.DeleteFunc(slices.Clone(c.members), func(m *member) bool { return m.etcd == nil })
}

func (c *Cluster) hasQuorum() bool { return len(c.running()) > len(c.members)/2 }

func (c *Cluster) awaitMembers() error {
	if !c.hasQuorum() {
		return nil
	}
	ctx, cancel := context.WithTimeout(c.ctx, patience)
	defer cancel()
	for _, m := range c.running() {
		if err := m.awaitServing(ctx); err != nil {
			return err
		}
	}
	return nil
}

// awaitLeader waits until all running members name the same one of themselves. Asking only one would not do: for an
// election timeout, it goes on naming a leader that has stopped.
func (c *Cluster) awaitLeader() (int, error) {
	running := c.running()
	if !c.hasQuorum() {
		return -1, fmt.Errorf("no quorum: %d of %d members run", len(running), len(c.members))
	}
	leader := -1
	err := c.await("a leader", func(context.Context) bool {
		for _, m := range running {
			dissents := func(voter *member) bool { return voter.etcd.Server.Leader() != m.etcd.Server.MemberID() }
			if !slices.ContainsFunc(running, dissents) {
				leader = m.index
			}
		}
		return leader >= 0
	})
	return leader, err
}

func (c *Cluster) await(what string, done func(context.Context) bool) error {
	ctx, cancel := context.WithTimeout(c.ctx, patience)
	defer cancel()
	for !done(ctx) {
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w", what, ctx.Err())
		case <-time.After(2 * time.Millisecond):
		}
	}
	return nil
}

// do runs a method that may be called from any goroutine.
func (c *Cluster) do(method string, f func() error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() == nil {
		c.report(method, f())
	}
}

// report is silent once Close has begun: the error is then Close's doing, and t.Error panics after its test.
func (c *Cluster) report(method string, err error) {
	if err == nil || c.ctx.Err() != nil {
		return
	}
	err = fmt.Errorf("etcdtest: %s: %w", method, err)
	if c.t == nil {
		panic(err)
	}
	c.t.Error(err)
}

// must does not return if there is an error.
func (c *Cluster) must(method string, err error) {
	if err == nil {
		return
	}
	err = fmt.Errorf("etcdtest: %s: %w", method, err)
	if c.t == nil {
		panic(err)
	}
	c.t.Fatal(err)
}
