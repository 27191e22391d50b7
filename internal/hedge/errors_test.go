package hedge_test

import (
	"context"
	"errors"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock/internal/hedge"
)

func TestEachErrorIsRetriedOnlyIfThatCanHelpAndRejectedOnlyIfNothingWasApplied(t *testing.T) {
	type kind struct{ transient, rejected, tooLarge bool }
	for want, errs := range map[kind][]error{
		{transient: true}: {
			context.Canceled, context.DeadlineExceeded, hedge.ErrNoAnswer,
			rpctypes.ErrNoLeader, rpctypes.ErrNotLeader, rpctypes.ErrLeaderChanged, rpctypes.ErrStopped, rpctypes.ErrTimeout,
			rpctypes.ErrTimeoutDueToLeaderFail, rpctypes.ErrTimeoutDueToConnectionLost,
			status.Error(codes.Unknown, "not a primary lessor"),
			status.Error(codes.FailedPrecondition, "etcdserver: rpc not supported for learner"),
			status.Error(codes.Unavailable, "connection reset"), status.Error(codes.Internal, "RST_STREAM"),
			status.Error(codes.DeadlineExceeded, "a proxy's"), status.Error(codes.Canceled, "a proxy's"),
		},
		{transient: true, rejected: true}: {rpctypes.ErrTooManyRequests, rpctypes.ErrAuthOldRevision},
		{rejected: true}:                  {rpctypes.ErrLeaseNotFound, rpctypes.ErrPermissionDenied},
		{rejected: true, tooLarge: true}: {
			rpctypes.ErrTooManyOps, rpctypes.ErrRequestTooLarge,
			status.Error(codes.ResourceExhausted, "trying to send message larger than max (9 vs. 8)"),
		},
		{tooLarge: true}: {status.Error(codes.ResourceExhausted, "grpc: received message larger than max (9 vs. 8)")},
		{}: {
			nil, rpctypes.ErrNoSpace, rpctypes.ErrCorrupt, rpctypes.ErrAuthFailed, rpctypes.ErrInvalidAuthToken,
			rpctypes.ErrUserEmpty, rpctypes.ErrLeaseExist, hedge.ErrInconclusive, hedge.Permanent(errors.New("marked")),
		},
	} {
		for _, err := range errs {
			if got := (kind{hedge.Transient(err), hedge.Rejected(err), hedge.TooLarge(err)}); got != want {
				t.Errorf("%v is %+v; want %+v", err, got, want)
			}
		}
	}
}
