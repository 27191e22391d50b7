package resource

import "github.com/etcdlock/etcdlock/testbed/campaign/history"

// A Transport takes a request to a Resource. [Resource.Serve] is one, and [Remote] makes one.
type Transport func(Request) (Reply, error)

// A Client is a worker's way to a [Resource].
type Client struct {
	Transport Transport
	Worker    string
}

// Read returns the value of a grant's name, unless the fence refuses.
func (c Client) Read(g history.Grant) (value string, ok bool, err error) {
	rep, err := c.send(Read, Request{Grant: g})
	return rep.Value, !rep.Stale, err
}

// Write replaces the value with parent plus the update id, unless the fence refuses.
func (c Client) Write(g history.Grant, id, parent string) (ok bool, err error) {
	rep, err := c.send(Write, Request{Grant: g, ID: id, Parent: parent})
	return !rep.Stale, err
}

// Offer leaves a detached grant for any worker to Take, unless one is waiting already.
func (c Client) Offer(g history.Grant) (ok bool, err error) {
	rep, err := c.send(Offer, Request{Grant: g})
	return rep.Grant == history.Grant{}, err
}

// Take returns the grant on offer, if there is one.
func (c Client) Take() (g history.Grant, ok bool, err error) {
	rep, err := c.send(Take, Request{})
	return rep.Grant, rep.Grant != history.Grant{}, err
}

func (c Client) send(verb Verb, req Request) (Reply, error) {
	req.Verb, req.Worker = verb, c.Worker
	return c.Transport(req)
}
