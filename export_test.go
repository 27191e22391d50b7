package etcdlock

import clientv3 "go.etcd.io/etcd/client/v3"

// SpareLeases lets the tests on real etcd see the pool.
func (c *Client) SpareLeases() (ids []clientv3.LeaseID) {
	c.leases.mu.Lock()
	defer c.leases.mu.Unlock()
	for _, l := range c.leases.spares {
		ids = append(ids, l.id)
	}
	return ids
}
