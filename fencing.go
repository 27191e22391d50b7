package etcdlock

import (
	"context"
	"fmt"
	"math"
	"strconv"
	"sync"
)

// Token is a fencing token: the etcd revision at which a lock was granted. It is above zero, and each grant of a name
// has a larger one than all before it. Tokens are not consecutive, and grants of different names may share one.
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

// Fence guards one resource, in the process that has it, with the tokens of one lock name. It remembers the largest
// token that it has seen, its high-water mark. The zero value is ready, and keeps the mark in memory: use [NewFence] if
// the resource outlasts the process. A Fence is safe for concurrent use, and must not be copied.
type Fence struct {
	mu      sync.Mutex
	largest Token
	calls   int // running or waiting
	// turn is full while a call runs. It exists only while there are calls, because a channel that outlived them would
	// tie the Fence to one testing/synctest bubble.
	turn chan struct{}

	store *markStore // nil for a Fence in memory; a pointer, so that Fence is comparable
}

// A markStore makes a Fence's high-water mark last. Only the call whose turn it is may use it.
type markStore struct {
	save  func(Token) error
	saved Token
}

// NewFence returns a Fence whose high-water mark outlasts the process. Pass the token that was last saved as largest,
// or 0 if there is none. If largest is negative, every call is [ErrInvalid].
//
// The Fence calls save before the first access with a larger token, and save must make that token durable before it
// returns nil. If it fails, the access does not run, and the next call that is not stale saves again. Calls of save run
// one at a time, never beside an access, and never with a smaller token than before. They must not use the Fence. With
// a nil save, nothing is saved.
func NewFence(largest Token, save func(Token) error) *Fence {
	f := &Fence{largest: largest}
	if save != nil {
		f.store = &markStore{save: save, saved: largest}
	}
	return f
}

// Do runs access and returns its error, unless the fence has seen a larger token: then it returns a [*StaleError].
// An equal token passes. The check and the access are one step, so calls run one at a time, and access must not use
// the same Fence.
//
// The high-water mark rises as a call arrives, and stays even if access fails or panics. A new holder therefore waits
// for the access that is running, and for none of the old holder's calls that are waiting.
//
// Send reads through the fence as well as writes. Otherwise an old holder can still write between the new holder's
// read and its first write.
func (f *Fence) Do(token Token, access func() error) error {
	return f.DoContext(context.Background(), token, access)
}

// DoContext is [Fence.Do] for a caller that may leave. If ctx ends before access starts, DoContext stops waiting and
// returns ctx.Err(), and access does not run. A save or an access that has started is always waited for.
func (f *Fence) DoContext(ctx context.Context, token Token, access func() error) error {
	if err := checkToken(token); err != nil {
		return err
	}
	if access == nil {
		return invalid("access is nil; want a function")
	}
	if err := f.admit(ctx, token); err != nil {
		return err
	}
	turn := f.join()
	defer f.leave()
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	// This is the check that safety rests on. A larger token that arrives after it waits for the turn.
	if err := f.admit(ctx, token); err != nil {
		return err
	}
	if f.store != nil && token > f.store.saved {
		if err := f.store.save(token); err != nil {
			return fmt.Errorf("etcdlock: save fencing token %d: %w", token, err)
		}
		f.store.saved = token
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	return access()
}

// admit raises the high-water mark to token, unless the caller has left or the token is stale.
func (f *Fence) admit(ctx context.Context, token Token) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case f.largest < 0: // To take a damaged mark for none would let every old token in.
		return invalid(fmt.Sprintf("NewFence got %d as largest; want the saved token, or 0", f.largest))
	case token < f.largest:
		return &StaleError{Token: token, Largest: f.largest}
	}
	f.largest = token
	return nil
}

func (f *Fence) join() (turn chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.calls++; f.calls == 1 {
		f.turn = make(chan struct{}, 1)
	}
	return f.turn
}

func (f *Fence) leave() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.calls--; f.calls == 0 {
		f.turn = nil
	}
}
