package etcdlock

import (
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
		return 0, invalid(fmt.Sprintf("token is %.40q; want decimal digits for a number from 1 to %d", s, int64(math.MaxInt64)))
	}
	return Token(n), nil
}

// Fence guards one resource with the tokens of one lock name. It remembers, in memory, the largest token that the
// resource has accepted. The zero value is ready. A Fence is safe for concurrent use, and must not be copied.
type Fence struct {
	mu      sync.Mutex
	largest Token
}

// Do runs access and returns its error, unless the fence has seen a larger token: then it returns a [*StaleError].
// An equal token passes. The check and the access are one step, so calls run one at a time, and access must not call
// Do on the same Fence. The mark rises before access runs, and stays even if access fails or panics.
//
// Send reads through the fence as well as writes. Otherwise an old holder can still write between the new holder's
// read and its first write.
func (f *Fence) Do(token Token, access func() error) error {
	if err := checkToken(token); err != nil {
		return err
	}
	if access == nil {
		return invalid("access is nil; want a function")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if token < f.largest {
		return &StaleError{Token: token, Largest: f.largest}
	}
	f.largest = token
	return access()
}
