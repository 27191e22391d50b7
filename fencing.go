package etcdlock

import (
	"context"
	"fmt"
	"math"
	"strconv"

	"github.com/etcdlock/etcdlock/internal/gate"
)

// Token is a fencing token: the etcd revision at which a lock was granted. It is above zero, and each grant of a name
// has a larger token than all earlier grants of that name. Tokens are not consecutive, and grants of different names
// may have the same token.
type Token int64

// String returns the token in decimal, the form that [ParseToken] reads.
func (t Token) String() string { return strconv.FormatInt(int64(t), 10) }

// ParseToken reads a token written in decimal digits. Anything else, zero included, is [ErrInvalid].
func ParseToken(s string) (Token, error) {
	n, err := strconv.ParseUint(s, 10, 63)
	if err != nil || n == 0 {
		return 0, invalid(fmt.Sprintf("token is %.40q; want decimal digits for a number from 1 to %d",
			s, int64(math.MaxInt64)))
	}
	return Token(n), nil
}

// Fence guards one resource by refusing stale tokens. It belongs in the process that has the resource, and all its
// tokens must come from one lock name. It remembers the largest token that it has seen, its high-water mark. The zero
// value is ready, and keeps the mark in memory: use [NewFence] if the resource outlasts the process. A Fence is safe
// for concurrent use, and must not be copied.
type Fence gate.Gate

// NewFence returns a Fence whose high-water mark outlasts the process. For largest, pass the token that was last saved,
// or 0 if there is none. If largest is negative, every call on the Fence fails with [ErrInvalid].
//
// The Fence calls save before the first access with a larger token, and save must make that token durable before it
// returns nil. If save fails, the access does not run, and the next call whose token is not stale calls save again.
// Calls of save run one at a time, never during an access, and never with a smaller token than before. The save
// function must not use the Fence. With a nil save, nothing is saved.
func NewFence(largest Token, save func(Token) error) *Fence {
	if largest < 0 { // Treating a damaged mark as 0 would let every old token in.
		err := invalid(fmt.Sprintf("NewFence got %d as largest; want the saved token, or 0", largest))
		return (*Fence)(gate.Broken(err))
	}
	return (*Fence)(gate.New(int64(largest), func(token int64) error {
		if save == nil {
			return nil
		}
		if err := save(Token(token)); err != nil {
			return fmt.Errorf("etcdlock: save fencing token %d: %w", token, err)
		}
		return nil
	}))
}

// Do runs access and returns its error, unless the fence has seen a larger token: then it returns a [*StaleError].
// An equal token passes. The check and the access are one step, so calls run one at a time, and access must not use
// the same Fence.
//
// The high-water mark rises as soon as a call arrives, and stays raised even if access fails or panics. A new holder
// therefore waits only for the access that is running: the old holder's queued calls are refused. Do cannot interrupt a
// running access, so access must not block waiting for a lock holder, which may be paused. [FenceHandler] and package
// grpcfence do interrupt their handlers.
//
// Send reads through the fence as well as writes. Otherwise an old holder can still write between the new holder's
// read and its first write.
func (f *Fence) Do(token Token, access func() error) error {
	return f.DoContext(context.Background(), token, access)
}

// DoContext is [Fence.Do] with a context that bounds the wait. If ctx ends before access starts, DoContext stops waiting and
// returns ctx.Err(), and access does not run. Once a save or the access has started, DoContext always waits for it to finish.
func (f *Fence) DoContext(ctx context.Context, token Token, access func() error) error {
	if err := checkToken(token); err != nil {
		return err
	}
	if access == nil {
		return invalid("access is nil; want a function")
	}
	leave, err := (*gate.Gate)(f).Enter(ctx, gateCall(token))
	if err != nil {
		return err
	}
	defer leave()
	return access()
}

func gateCall(token Token) gate.Call {
	return gate.Call{
		Token: int64(token),
		Stale: func(largest int64) error { return &StaleError{Token: token, Largest: Token(largest)} },
	}
}
