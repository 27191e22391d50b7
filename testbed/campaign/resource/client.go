package resource

import "github.com/etcdlock/etcdlock/testbed/campaign/history"

// A Transport takes a request to a Resource. [Resource.Serve] is one, and [Remote] makes one.
type Transport func(Request) (Reply, error)

// A Client is a worker's way to a [Resource].
type Client struct {
	Transport Transport
	Worker    string
}

// Read returns the value of each grant's name, unless a fence refuses. The names must differ.
func (c Client) Read(grants []history.Grant) (values []Value, ok bool, err error) {
	rep, err := c.send(Request{Verb: Read, Grants: grants})
	return rep.Values, !rep.Stale, err
}

// Write replaces the value of each grant's name with the given one plus the update id, or none if a fence refuses.
func (c Client) Write(grants []history.Grant, id string, values []Value) (ok bool, err error) {
	rep, err := c.send(Request{Verb: Write, Grants: grants, ID: id, Values: values})
	return !rep.Stale, err
}

// Offer leaves a detached grant for any worker to Take, unless one is waiting already.
func (c Client) Offer(g history.Grant) (ok bool, err error) {
	rep, err := c.send(Request{Verb: Offer, Offered: g})
	return rep.Offered == history.Grant{}, err
}

// Take returns the grant on offer, if there is one.
func (c Client) Take() (g history.Grant, ok bool, err error) {
	rep, err := c.send(Request{Verb: Take})
	return rep.Offered, rep.Offered != history.Grant{}, err
}

func (c Client) send(req Request) (Reply, error) {
	req.Worker = c.Worker
	return c.Transport(req)
}
