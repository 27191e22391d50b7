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

// WithTTL is [Config.TTL] for one lock, held or detached, and has the same range. It shortens the renewal period if it must.
//
// Each TTL takes a lease, so a Client holds or waits for locks of at most 64 different TTLs at once. One more is
// [ErrInvalid].
func WithTTL(d time.Duration) Option { return func(o *options) { o.ttl = d } }

// WithMaxWait bounds the wait for a lock, but not the work under it. When d has passed, the error is the latest outcome,
// a [*HeldError] or [ErrUnavailable], and matches no context error. However short d is, etcd is asked, and has a second
// to answer. With 0 it is asked once, as by [Client.TryAcquire].
func WithMaxWait(d time.Duration) Option { return func(o *options) { o.maxWait = &d } }

// WithMinHold keeps the name taken until d after the grant, so that a job which several hosts start at about the same
// time runs once. An earlier release still returns at once. The released token stops working, and the name stays taken.
// The record moves to a lease that it shares with the others that are due in the same second.
//
// Each such lease costs etcd a disk commit when it ends, so keep a fleet under about ten of them a second.
//
// If the process then exits, the record goes by itself, up to 2.5 s late. An election in etcd restarts the minimum hold,
// so it can last twice as long. A holder that dies before etcd has confirmed its release frees the name after a TTL.
func WithMinHold(d time.Duration) Option { return func(o *options) { o.minHold = d } }

// WithNote says why the lock is held. [Client.Inspect] shows it, and since when. It is limited as a holder is: 1 to 256
// bytes of UTF-8 without control characters.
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
