package cluster

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// WaitReady waits until every member that is not down, frozen or cut off by Partition answers a linearizable read.
func (c *Cluster) WaitReady(ctx context.Context) error {
	var crash error
	err := poll(ctx, func(ctx context.Context) error {
		if crash = c.crashes(); crash != nil {
			return nil
		}
		for _, i := range c.healthy() {
			// A full quota is an alarm, but such a member still serves.
			if _, err := c.get(ctx, i, "/health?exclude=NOSPACE"); err != nil {
				return err
			}
		}
		return nil
	})
	return errors.Join(crash, err)
}

func (c *Cluster) crashes() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var err error
	for _, m := range c.members {
		err = errors.Join(err, m.crash())
	}
	return err
}

// Leader waits until a member that is not down, frozen or cut off by Partition leads, and returns its number.
func (c *Cluster) Leader(ctx context.Context) (int, error) {
	var leaders []int
	err := poll(ctx, func(ctx context.Context) error {
		leaders = slices.DeleteFunc(c.healthy(), func(i int) bool {
			leads, err := c.Metric(ctx, i, "etcd_server_is_leader")
			return err != nil || leads == 0
		})
		if len(leaders) != 1 {
			return fmt.Errorf("%d members claim to lead", len(leaders))
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	return leaders[0], nil
}

// Metric returns the sum of a member's series of that name which have all the labels, each given as `key="value"`.
// It is an error if there is no such series.
func (c *Cluster) Metric(ctx context.Context, i int, name string, labels ...string) (float64, error) {
	lines, err := c.get(ctx, i, "/metrics")
	if err != nil {
		return 0, err
	}
	sum, found := 0.0, false
	for _, line := range lines {
		named := strings.HasPrefix(line, name+" ") || strings.HasPrefix(line, name+"{")
		if !named || slices.ContainsFunc(labels, func(label string) bool { return !strings.Contains(line, label) }) {
			continue
		}
		value, err := strconv.ParseFloat(line[strings.LastIndexByte(line, ' ')+1:], 64)
		if err != nil {
			return 0, err
		}
		sum, found = sum+value, true
	}
	if !found {
		return 0, fmt.Errorf("member %d has no metric %s%v", i, name, labels)
	}
	return sum, nil
}

func (c *Cluster) healthy() []int {
	c.mu.Lock()
	defer c.mu.Unlock()
	var healthy []int
	for i, m := range c.members {
		if m.process != nil && !m.frozen && !m.isolated && !m.stray {
			healthy = append(healthy, i)
		}
	}
	return healthy
}

// get reads the lines of a member's page. Unlike the gRPC calls, these pages need no login.
func (c *Cluster) get(ctx context.Context, i int, path string) ([]string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.Endpoints()[i]+path, nil)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{TLSClientConfig: c.cfg.TLS, DisableKeepAlives: true, DisableCompression: true}
	response, err := (&http.Client{Transport: transport, Timeout: patience}).Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var lines []string
	scanner := bufio.NewScanner(response.Body)
	for scanner.Scan() {
		lines = append(lines, scanner.Text())
	}
	if response.StatusCode != http.StatusOK {
		return nil, errors.Join(fmt.Errorf("member %d: %s: %s %s", i, path, response.Status, lines), scanner.Err())
	}
	return lines, scanner.Err()
}
