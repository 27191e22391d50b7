package hedge

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cenkalti/backoff/v4"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var (
	// ErrUnavailable is wrapped by every failure that may be temporary.
	ErrUnavailable = errors.New("etcd is unavailable")
	// ErrNoAnswer ends a request that reached its own timeout or its caller's, when no attempt gave a more specific error.
	ErrNoAnswer = fmt.Errorf("%w: no answer", ErrUnavailable)
	// ErrClosed is the root of the error for a closed connection.
	ErrClosed = errors.New("client is closed")
	// ErrInconclusive is for an attempt to return when another attempt of the same request may have caused its answer.
	// [Do] then starts no more attempts, and waits for the running attempts for as long again as the request has taken.
	ErrInconclusive = errors.New("the answer is inconclusive")
)

// Permanent marks err as one that no retry can mend.
func Permanent(err error) error { return backoff.Permanent(err) }

// Transient reports whether the same request could succeed a moment later.
func Transient(err error) bool {
	if _, marked := errors.AsType[*backoff.PermanentError](err); marked || err == nil || errors.Is(err, ErrInconclusive) {
		return false
	}
	// The variable for a learner's refusal has another name in each release of the client, so its text is compared.
	if isAny(err, rpctypes.ErrTooManyRequests, rpctypes.ErrNotLeader, rpctypes.ErrAuthOldRevision) ||
		strings.HasSuffix(err.Error(), "rpc not supported for learner") {
		return true
	}
	code := status.Code(err)
	if known, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		code = known.Code()
	}
	switch code {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Aborted, codes.Internal, codes.Unknown:
		return true
	default:
		return false
	}
}

// Rejected reports whether err proves that etcd did not apply the request, and never will. ErrNoSpace does not: etcd
// applies the write that crosses its quota, and reports the error all the same.
func Rejected(err error) bool {
	return isAny(err, rpctypes.ErrLeaseNotFound, rpctypes.ErrPermissionDenied, rpctypes.ErrTooManyOps, rpctypes.ErrDuplicateKey,
		rpctypes.ErrRequestTooLarge, rpctypes.ErrTooManyRequests, rpctypes.ErrAuthOldRevision) ||
		err != nil && strings.Contains(err.Error(), "send message larger than max") // The client's own size limit.
}

// TooLarge reports whether a request or its answer broke a limit on size, of etcd's or of the client's.
func TooLarge(err error) bool {
	return isAny(err, rpctypes.ErrTooManyOps, rpctypes.ErrRequestTooLarge) ||
		status.Code(err) == codes.ResourceExhausted && strings.Contains(err.Error(), "larger than max")
}

func isAny(err error, kinds ...error) bool {
	return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
}

// Unavailable turns a transient failure into the error of a request that got no further.
func Unavailable(err error) error {
	if errors.Is(err, ErrUnavailable) {
		return err
	}
	return fmt.Errorf("%w: %s", ErrUnavailable, err.Error()) // Not wrapped: a context error would look like the caller's.
}
