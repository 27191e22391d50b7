package etcdlock

import "time"

// Stats is what a [Client] is doing, and has done. Each name of a [Client.DoAll] counts as a lock. [Client.Renew] and
// [Client.Release] are not counted, since their grants may come from any Client.
type Stats struct {
	Held        int           // locks held now; a lock released during its minimum hold is not counted
	Waiting     int           // calls that are waiting for a lock
	Leases      int           // leases that are being renewed, idle ones too
	LongestHold time.Duration // age of the oldest lock held now

	Granted         int64 // locks granted
	Refused         int64 // calls that asked once, and found the lock held
	GaveUp          int64 // calls that waited, until their context or WithMaxWait ended
	Lost            int64 // locks that ended with ErrLost, or whose release found them lost
	RenewalFailures int64 // failed renewals, counted once for each lock on the lease
}

// Stats returns a snapshot of the Client's counters. It does no I/O.
func (c *Client) Stats() Stats {
	leases := c.leases.Len()
	c.mu.Lock()
	defer c.mu.Unlock()
	stats, now := c.stats, time.Now()
	stats.Leases = leases
	for l := range c.locks {
		stats.LongestHold = max(stats.LongestHold, now.Sub(l.granted))
	}
	return stats
}

func (c *Client) count(change func(*Stats)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.stats)
}
