package etcdlock

import (
	"cmp"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Option changes one acquisition.
type Option func(*options)

type options struct {
	holder  string
	note    *string
	maxWait *time.Duration
	minHold time.Duration
	ttl     time.Duration
}

// WithHolder records identity as the holder of this acquisition, in place of [Config.Holder].
func WithHolder(identity string) Option { return func(o *options) { o.holder = identity } }

// WithTTL replaces [Config.TTL] for one lock, also after [Lock.Detach], and has the same range. If 3/10 of d is shorter
// than [Config.RenewEvery], the lock is renewed at that shorter interval.
//
// Each TTL needs its own lease, so a Client holds or waits for locks of at most 64 different TTLs at once. A call that
// asks for a 65th fails with [ErrInvalid].
func WithTTL(d time.Duration) Option { return func(o *options) { o.ttl = d } }

// WithMaxWait bounds the wait for a lock, but not the work under it. When d has passed, the call returns the outcome of
// the latest attempt, a [*HeldError] or [ErrUnavailable], and that error matches no context error. However short d is,
// the call asks etcd, and gives it a second to answer. If d is 0, the call asks once, as [Client.TryAcquire] does.
func WithMaxWait(d time.Duration) Option { return func(o *options) { o.maxWait = &d } }

// WithMinHold keeps the name taken until d after the grant, so that a job which several hosts start at about the same time
// runs once. An earlier release still returns at once. The released token stops working, and the name stays taken. To keep
// the name, the release moves the record to a lease that is shared by the Client's minimum holds that end in the same second.
//
// Each such lease costs etcd a disk commit when it ends, so all Clients together should use fewer than about ten such
// leases a second.
//
// If the process exits after the release, etcd deletes the record, up to 2.5 s after the minimum hold ends. An election
// in etcd restarts the minimum hold, so it can last twice as long. If the holder dies before etcd has confirmed the
// release, the name is freed after a TTL, whatever d is.
func WithMinHold(d time.Duration) Option { return func(o *options) { o.minHold = d } }

// WithNote says why the lock is held. [Client.Inspect] shows the text, and since when the lock has been held. The text
// has the same limits as a holder: 1 to 256 bytes of UTF-8 without control characters.
func WithNote(text string) Option { return func(o *options) { o.note = &text } }

// apply sets the request's options, and checks the result.
func (req *acquireRequest) apply(opts []Option) error {
	for _, opt := range opts {
		if opt == nil {
			return invalid("an Option is nil")
		}
		opt(&req.options)
	}
	var err error
	for _, name := range req.names {
		err = cmp.Or(err, checkName(name))
	}
	if req.note != nil {
		err = cmp.Or(err, checkText("note", *req.note, maxHolderBytes))
	}
	if req.maxWait != nil && *req.maxWait < 0 {
		err = cmp.Or(err, invalid(fmt.Sprintf("WithMaxWait is %v; want 0 or more", *req.maxWait)))
	}
	if most := (clientv3.MaxLeaseTTL - 2) * time.Second; req.minHold < 0 || req.minHold > most {
		err = cmp.Or(err, invalid(fmt.Sprintf("WithMinHold is %v; want from 0 to %v", req.minHold, most)))
	}
	return cmp.Or(err, checkHolder(req.holder), checkTTL("WithTTL", req.ttl))
}
