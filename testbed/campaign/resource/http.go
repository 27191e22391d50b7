package resource

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
)

// ServeHTTP serves [Remote].
func (r *Resource) ServeHTTP(w http.ResponseWriter, hr *http.Request) {
	var (
		req Request
		rep Reply
	)
	err := json.NewDecoder(hr.Body).Decode(&req)
	if err == nil {
		rep, err = r.Serve(req)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	_ = json.NewEncoder(w).Encode(rep) // the worker may have been killed
}

// Remote reaches a Resource at a URL. It has no timeout, so that a worker that is frozen inside a request completes it
// when it wakes.
func Remote(url string) Transport {
	return func(req Request) (Reply, error) {
		body, err := json.Marshal(req)
		if err != nil {
			return Reply{}, err
		}
		resp, err := http.Post(url, "application/json", bytes.NewReader(body))
		if err != nil {
			return Reply{}, err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return Reply{}, fmt.Errorf("resource: %+v: %s", req, resp.Status)
		}
		var rep Reply
		err = json.NewDecoder(resp.Body).Decode(&rep)
		return rep, err
	}
}
