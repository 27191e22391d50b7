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
}

// WithHolder records identity as the holder of this acquisition, in place of [Config.Holder].
func WithHolder(identity string) Option { return func(o *options) { o.holder = identity } }

// WithMaxWait bounds the wait for a lock, but not the work under it. When d has passed, the error is the latest outcome,
// a [*HeldError] or [ErrUnavailable], and matches no context error. However short d is, etcd is asked, and has a second
// to answer. With 0 it is asked once, as by [Client.TryAcquire].
func WithMaxWait(d time.Duration) Option { return func(o *options) { o.maxWait = &d } }

// WithMinHold keeps the name taken until d after the grant, so that a job which several hosts start at about the same
// time runs once. An earlier release still returns at once. It leaves the record to the same holder, under a new token
// that nobody has, and on a lease that it shares with those that are due in the same second.
//
// Each such lease costs etcd a disk commit when it ends, so keep a fleet under about ten of them a second.
//
// If the process then exits, the record goes by itself, up to 2.5 s late, or later still if an election in etcd starts the
// lease's time again. A holder that dies before etcd has confirmed its release frees the name after a TTL, as always.
func WithMinHold(d time.Duration) Option { return func(o *options) { o.minHold = d } }

// WithNote says why the lock is held. [Client.Inspect] shows it, and since when. It is limited as a holder is: 1 to 256
// bytes of UTF-8 without control characters.
func WithNote(text string) Option { return func(o *options) { o.note = &text } }

// apply sets a claim's options, and checks the result.
func (cl *claim) apply(opts []Option) error {
	for _, opt := range opts {
		if opt == nil {
			return invalid("an Option is nil")
		}
		opt(&cl.options)
	}
	var err error
	for _, name := range cl.names {
		err = cmp.Or(err, checkName(name))
	}
	if cl.note != nil {
		err = cmp.Or(err, checkText("note", *cl.note, maxHolderBytes))
	}
	if cl.maxWait != nil && *cl.maxWait < 0 {
		err = cmp.Or(err, invalid(fmt.Sprintf("WithMaxWait is %v; want 0 or more", *cl.maxWait)))
	}
	if most := (clientv3.MaxLeaseTTL - 2) * time.Second; cl.minHold < 0 || cl.minHold > most {
		err = cmp.Or(err, invalid(fmt.Sprintf("WithMinHold is %v; want from 0 to %v", cl.minHold, most)))
	}
	return cmp.Or(err, checkHolder(cl.holder))
}
