// Package history is what the processes of a campaign write down, and all that its checks read.
package history

import (
	"fmt"
	"time"

	"github.com/etcdlock/etcdlock"
)

// A Kind says what an [Event] is, and so which of its fields are set.
type Kind string

// Written by a worker about the library's API.
const (
	// Call has ID, Op and Grant, and comes before the call is made. An acquisition has Names, of Grant only the holder,
	// its options, and as Until any deadline of its context. OpDoEnd has Names too, and OpListPrefix has Prefix.
	Call Kind = "call"
	// Return has ID and Outcome; Grant as granted, detached, refused or inspected, with Note and, as Start, Since; Listed; and the
	// error as Detail.
	Return Kind = "return"

	Observed Kind = "observed" // the Observe with this ID yielded Grant; a slow reader asks for no more before Until
	Belief   Kind = "belief"   // the library, asked at Start, said that Grant is held; Until, if it tells; Op, if detached
	Extended Kind = "extended" // Client.Renew, called at Start, said that Grant can be trusted until Until
	Distrust Kind = "distrust" // the call made at Start failed with ErrWrongCluster
	Loss     Kind = "loss"     // OnEvent said that the Lock of Grant was lost, for the reason in Detail
	Acked    Kind = "acked"    // the resource acknowledged update ID of Grant
	Bug      Kind = "bug"      // Detail: a broken promise that the worker could see by itself
)

// Written by a worker about its gRPC traffic, from beneath the library.
const (
	KeepAlive Kind = "keepalive"  // for Lease, before it is sent; ID, if that Client.Renew sent it
	Left      Kind = "left"       // etcd told a Client.Renew that Lease had TTL left, in answer to a request sent at Start
	Promise   Kind = "promise"    // etcd gave Lease a TTL, by a grant or (with a Term) a keepalive sent at Start
	Revoke    Kind = "revoke"     // for Lease, before it is sent
	FailedTxn Kind = "failed-txn" // a transaction sent at Start got an error, so its outcome may be unknown
	Resent    Kind = "resent"     // the etcd client hides that error from the library, and sends the transaction again
	Attempt   Kind = "attempt"    // one sent at Start would put Grant on Lease; it got Revision, or its Outcome is Unknown
	Claim     Kind = "claim"      // one sent at Start would put the hint of Grant.Name on Lease
	Waiting   Kind = "waiting"    // a request sent at Start is slow, and may put Grant on Lease; its Trouble follows, unless the worker is killed
	Trouble   Kind = "trouble"    // a request sent at Start was slow, or failed
	Batch     Kind = "batch"      // a transaction with several nested ones was answered
)

// Written by the observer about etcd.
const (
	Put       Kind = "put"       // the record Grant appeared on Lease, perhaps in place of another
	Delete    Kind = "delete"    // the record of Grant.Name went at Revision
	Witnessed Kind = "witnessed" // a key of the observer's was attached to Lease
	LeaseEnd  Kind = "lease-end" // that key went at Revision, so Lease ended then
	Probe     Kind = "probe"     // a linearizable read sent at Start saw Revision and Term
	Hint      Kind = "hint"      // the hint of Grant.Name was put on Lease, or deleted if that is 0; only the simulation tells
)

// Written by the resource.
const (
	Write      Kind = "write"       // update ID of Grant replaced the value with its Parent plus itself
	Transfer   Kind = "transfer"    // update ID wrote several names, and left the balances with this Total
	StaleRead  Kind = "stale-read"  // the fence refused Grant
	StaleWrite Kind = "stale-write" // the fence refused update ID of Grant
)

// Written by the campaign.
const (
	Fault  Kind = "fault"  // Detail, from Start on
	Frozen Kind = "frozen" // the worker named in Detail was stopped, or by its own account starved, from Start on
	Remove Kind = "remove" // the campaign is about to delete the record Grant, as an operator might
	// Hazard is a fault, from Start until Until, that may cost a lock of the worker named in Detail, or of any if that is empty.
	Hazard Kind = "hazard"
)

// An Op is a call of the library.
type Op string

// The calls. Do, DoAll and DoAny are two each: their own until the work starts, and OpDoEnd from when it returns.
const (
	OpTryAcquire   Op = "TryAcquire"
	OpAcquire      Op = "Acquire"
	OpDo           Op = "Do"
	OpDoAll        Op = "DoAll"
	OpDoAny        Op = "DoAny"
	OpDoEnd        Op = "Do's release"
	OpRelease      Op = "Lock.Release"
	OpDetach       Op = "Detach"
	OpRenew        Op = "Renew"
	OpReleaseGrant Op = "Client.Release"
	OpInspect      Op = "Inspect"
	OpList         Op = "List"
	OpListPrefix   Op = "ListPrefix"
	OpObserve      Op = "Observe"
	OpCmp          Op = "Cmp" // a transaction with it, which is Lost if false
	OpClose        Op = "Close"
)

// Ops returns every Op.
func Ops() []Op {
	return []Op{
		OpTryAcquire, OpAcquire, OpDo, OpDoAll, OpDoAny, OpDoEnd, OpRelease, OpDetach,
		OpRenew, OpReleaseGrant, OpInspect, OpList, OpListPrefix, OpObserve, OpCmp, OpClose,
	}
}

// Acquires reports whether the call can create a record.
func (o Op) Acquires() bool {
	return o == OpTryAcquire || o == OpAcquire || o == OpDo || o == OpDoAll || o == OpDoAny
}

// Releases reports whether the call may remove the record of its grant.
func (o Op) Releases() bool { return o == OpRelease || o == OpReleaseGrant || o == OpDoEnd }

// An Outcome is the class of a call's result.
type Outcome string

// The outcomes.
const (
	OK      Outcome = "ok"
	Held    Outcome = "held"
	Free    Outcome = "free"
	Lost    Outcome = "lost"
	Unknown Outcome = "unknown" // out of time, unavailable or closed: the call says nothing of the lock
)

// A Grant converts to and from the library's.
type Grant struct {
	Name   string         `json:"name,omitzero"`
	Holder string         `json:"holder,omitzero"`
	Token  etcdlock.Token `json:"token,omitzero"`
}

func (g Grant) String() string { return fmt.Sprintf("%s#%d (%s)", g.Name, g.Token, g.Holder) }

// An Event is one line of a history.
type Event struct {
	At      Time   `json:"at"` // when it was written, so after whatever it reports
	Process string `json:"process"`
	Kind    Kind   `json:"kind"`

	Start     Time          `json:"start,omitzero"`
	ID        string        `json:"id,omitzero"`
	Op        Op            `json:"op,omitzero"`
	Outcome   Outcome       `json:"outcome,omitzero"`
	Grant     Grant         `json:"grant,omitzero"`
	Listed    []Grant       `json:"listed,omitzero"`
	Until     Time          `json:"until,omitzero"`
	Parent    string        `json:"parent,omitzero"`
	Lease     int64         `json:"lease,omitzero"`
	TTL       time.Duration `json:"ttl,omitzero"`
	Term      uint64        `json:"term,omitzero"`
	Revision  int64         `json:"revision,omitzero"`
	Detail    string        `json:"detail,omitzero"`
	Prefix    string        `json:"prefix,omitzero"`
	Total     int64         `json:"total,omitzero"`
	Cancelled bool          `json:"cancelled,omitzero"` // the call's context had ended, or its Client was closed

	Names   []string       `json:"names,omitzero"`
	Note    string         `json:"note,omitzero"`
	MinHold time.Duration  `json:"minHold,omitzero"`
	MaxWait *time.Duration `json:"maxWait,omitzero"`
}
