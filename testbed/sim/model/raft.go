package model

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	etcderrors "go.etcd.io/etcd/server/v3/etcdserver/errors"
)

// These are etcd's defaults.
const (
	heartbeat       = 100 * time.Millisecond
	electionTimeout = time.Second
	requestTimeout  = 7 * time.Second
	leaderlessLimit = 3 * time.Second // for a stream that requires a leader
)

// A message is a request or a response of etcd's API.
type message interface{ Marshal() ([]byte, error) }

type response interface {
	message
	GetHeader() *pb.ResponseHeader
}

type result struct {
	response response
	err      error
}

// An entry is committed as it joins the log: there is one log, and a proposal that raft would drop never gets there.
type entry struct {
	request   message // nil for the first of a term
	origin    *member // which answers on done; may be nil
	done      chan result
	term      uint64
	committed time.Time
	due       [Members]time.Time // when each member may apply it
	space     space
}

// The methods from here to tickLoop are called under the mutex.

func (m *member) running() bool { return m.state != Frozen && m.state != Down }

// inTouch reports whether the member's proposals and reads reach a quorum.
func (m *member) inTouch() bool {
	return m.state == Healthy && m.leader != nil && m.leaderTerm == m.c.term && m.c.serving()
}

func (m *member) follow() {
	if m.leader == nil || m.leaderTerm != m.c.term {
		m.forget()
		m.leader, m.leaderTerm = m.c.leader, m.c.term
		m.timeout = m.c.between(electionTimeout, 2*electionTimeout)
	}
	m.heard = time.Now()
	m.learn()
}

func (m *member) forget() {
	m.lessor.Demote()
	m.leader, m.heard = nil, time.Now()
	m.c.broadcast()
}

func (c *Cluster) serving() bool {
	healthy := 0
	for _, m := range c.members {
		if m.state == Healthy {
			healthy++
		}
	}
	return healthy > Members/2 && c.leader.state == Healthy && c.leader.leader == c.leader
}

func (c *Cluster) commit(e *entry) {
	e.term, e.committed, e.space = c.term, time.Now(), c.spaceFor(e.request)
	for i := range e.due {
		if i != c.leader.index {
			e.due[i] = e.committed.Add(c.hop())
		}
	}
	c.log = append(c.log, e)
	for _, m := range c.members {
		if m.inTouch() {
			m.learn()
		}
	}
}

func (c *Cluster) elect(winner *member) {
	if c.term++; c.leader != nil {
		c.counts[Election]++
	}
	c.leader = winner
	for _, m := range c.members {
		if m.state == Healthy {
			m.follow()
		}
	}
	c.commit(&entry{})
}

func (c *Cluster) tick() {
	serving := c.serving()
	var candidate *member
	votes := 0
	for _, m := range c.members {
		switch silence := time.Since(m.heard); {
		case m.state == Healthy && serving:
			m.follow()
		case m.state != Healthy && m.state != Isolated: // its raft does not tick
		case m.leader != nil && silence > m.timeout:
			m.forget()
		case m.leader == nil && silence > leaderlessLimit:
			m.endLed()
			m.led, m.endLed = context.WithCancel(c.life)
		}
		if m.state == Healthy && (m.leader == nil || time.Since(m.heard) > electionTimeout) {
			if votes++; m.leader == nil && (candidate == nil || c.rng.IntN(2) == 0) {
				candidate = m
			}
		}
	}
	if !serving && candidate != nil && votes > Members/2 {
		c.elect(candidate)
	}
}

func (c *Cluster) tickLoop() {
	for sleep(c.life, heartbeat) {
		c.mu.Lock()
		c.tick()
		c.mu.Unlock()
	}
}

// propose has the member put a request through raft, after a delay that is zero unless the request is to be late.
func (m *member) propose(ctx context.Context, request message, delay time.Duration) (response, error) {
	c, began := m.c, time.Now()
	e := &entry{request: request, origin: m, done: make(chan result, 1)}
	limit, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if !c.await(limit, func() bool { return m.leader != nil }) {
		return nil, timeout(ctx)
	}
	c.buffered.Add(1)
	c.tasks.Go(func() {
		defer c.buffered.Add(-1)
		if !sleep(c.life, delay+locked(c, func() time.Duration { return c.hop() + c.disk })) {
			return
		}
		// A proposal that finds no quorum is mostly dropped. The rest wait in a buffer, for however long it takes.
		kept := delay > 0 || locked(c, func() bool { return c.rng.IntN(3) == 0 })
		c.await(c.life, func() bool {
			if !m.inTouch() {
				return !kept
			}
			if c.commit(e); limit.Err() != nil {
				c.counts[AppliedLate]++
			}
			if time.Since(began) > time.Minute {
				c.counts[AppliedMinuteOld]++
			}
			return true
		})
	})
	select {
	case res := <-e.done:
		return res.response, res.err
	case <-limit.Done():
		return nil, timeout(ctx)
	}
}

// linearize waits until the member has applied all that was committed when it was called.
func (m *member) linearize(ctx context.Context) error {
	c := m.c
	limit, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	term := locked(c, func() uint64 { return m.leaderTerm })
	var index int
	var changed bool
	confirmed := sleep(limit, locked(c, c.hop)) && c.await(limit, func() bool {
		if changed = m.leaderTerm != term; !m.inTouch() {
			return changed
		}
		m.learn()
		index = len(c.log)
		return true
	})
	switch {
	case changed:
		return etcderrors.ErrLeaderChanged
	case !confirmed || !m.catchUp(limit, index):
		return timeout(ctx)
	}
	return nil
}

// timeout is the error of a request whose time ran out: the caller's, or else etcd's own.
func timeout(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return etcderrors.ErrTimeout
}
