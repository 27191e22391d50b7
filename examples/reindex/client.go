package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"github.com/etcdlock/etcdlock"
)

// indexClient calls the service. Its errors match etcdlock.ErrStale when the service knows of a newer holder.
type indexClient struct{ addr string }

func (c indexClient) read(ctx context.Context, token etcdlock.Token) ([]string, error) {
	body, err := c.call(ctx, token, http.MethodGet, nil)
	if err != nil {
		return nil, err
	}
	var index []string
	err = json.Unmarshal(body, &index)
	return index, err
}

func (c indexClient) write(ctx context.Context, token etcdlock.Token, index []string) error {
	body, err := json.Marshal(index)
	if err != nil {
		return err
	}
	_, err = c.call(ctx, token, http.MethodPut, body)
	return err
}

func (c indexClient) call(ctx context.Context, token etcdlock.Token, method string, body []byte) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, method, "http://"+c.addr+"/index", bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	resp, err := etcdlock.SendFenced(http.DefaultClient, req, token)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode >= 300 {
		return nil, fmt.Errorf("%s /index: %s: %s", method, resp.Status, bytes.TrimSpace(reply))
	}
	return reply, err
}
