package resource

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// A Client is a worker's way to a [Server]. Its calls have no timeout, so that a worker that is frozen inside one
// completes it when it wakes.
type Client struct {
	URL, Worker string
}

// Read returns the value of a grant's name, unless the fence refuses.
func (c Client) Read(g history.Grant) (value string, ok bool, err error) {
	rep, err := c.post("/read", request{Grant: g})
	return rep.Value, !rep.Stale, err
}

// Write replaces the value with parent plus the update id, unless the fence refuses.
func (c Client) Write(g history.Grant, id, parent string) (ok bool, err error) {
	rep, err := c.post("/write", request{Grant: g, ID: id, Parent: parent})
	return !rep.Stale, err
}

// Offer leaves a detached grant for any worker to Take, unless one is waiting already.
func (c Client) Offer(g history.Grant) (ok bool, err error) {
	rep, err := c.post("/offer", request{Grant: g})
	return rep.Grant == history.Grant{}, err
}

// Take returns the grant on offer, if there is one.
func (c Client) Take() (g history.Grant, ok bool, err error) {
	rep, err := c.post("/take", request{})
	return rep.Grant, rep.Grant != history.Grant{}, err
}

func (c Client) post(path string, req request) (reply, error) {
	req.Worker = c.Worker
	body, err := json.Marshal(req)
	if err != nil {
		return reply{}, err
	}
	resp, err := http.Post(c.URL+path, "application/json", bytes.NewReader(body))
	if err != nil {
		return reply{}, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return reply{}, fmt.Errorf("resource: %s %v: %s", path, req.Grant, resp.Status)
	}
	var rep reply
	err = json.NewDecoder(resp.Body).Decode(&rep)
	return rep, err
}
