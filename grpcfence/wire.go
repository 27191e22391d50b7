package grpcfence

import (
	"errors"
	"fmt"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock"
)

// The wire form. Programs in other languages depend on these.
const (
	tokenKey        = "fencing-token"
	domain          = "etcdlock"
	reasonMissing   = "FENCING_TOKEN_MISSING"
	reasonMalformed = "FENCING_TOKEN_MALFORMED"
	reasonStale     = "FENCING_TOKEN_STALE"
	refusedField    = "token"
	largestField    = "largest"
)

// A statusError wraps an etcdlock error, for errors.Is and errors.As, and also carries a gRPC status.
type statusError struct {
	error
	status *status.Status
}

func (e *statusError) Unwrap() error              { return e.error }
func (e *statusError) GRPCStatus() *status.Status { return e.status }

func refuse(cause error, code codes.Code, reason string, fields map[string]string) error {
	// WithDetails fails only for the code OK, or text that is not UTF-8.
	s, _ := status.New(code, cause.Error()).
		WithDetails(&errdetails.ErrorInfo{Domain: domain, Reason: reason, Metadata: fields})
	return &statusError{cause, s}
}

// parseToken reads the values of tokenKey. Its error is the refusal to send.
func parseToken(values []string) (etcdlock.Token, error) {
	if len(values) != 1 {
		reason := reasonMalformed
		if len(values) == 0 {
			reason = reasonMissing
		}
		err := fmt.Errorf("etcdlock: %w: the call has %d values of the metadata key %s; want one, the lock's token",
			etcdlock.ErrInvalid, len(values), tokenKey)
		return 0, refuse(err, codes.InvalidArgument, reason, nil)
	}
	token, err := etcdlock.ParseToken(values[0])
	if err != nil {
		return 0, refuse(err, codes.InvalidArgument, reasonMalformed, nil)
	}
	return token, nil
}

// encodeStale returns err unchanged unless it is a refusal of the caller's token. A refusal of another token, which the
// handler met under a lock of its own, says nothing about the caller's token.
func encodeStale(err error, token etcdlock.Token) error {
	stale, ok := errors.AsType[*etcdlock.StaleError](err)
	if !ok || stale.Token != token {
		return err
	}
	return refuse(stale, codes.FailedPrecondition, reasonStale,
		map[string]string{refusedField: stale.Token.String(), largestField: stale.Largest.String()})
}

// decodeStale returns err unchanged unless it is a refusal of the token that was sent. The tokens are compared because
// a server may pass on a refusal that it got for a token of its own.
func decodeStale(err error, sent etcdlock.Token) error {
	s := status.Convert(err)
	if sent == 0 || s.Code() != codes.FailedPrecondition {
		return err
	}
	for _, detail := range s.Details() {
		info, _ := detail.(*errdetails.ErrorInfo)
		if info.GetDomain() != domain || info.GetReason() != reasonStale {
			continue
		}
		// A field that is malformed reads as 0, which fails the comparison.
		refused, _ := etcdlock.ParseToken(info.GetMetadata()[refusedField])
		largest, _ := etcdlock.ParseToken(info.GetMetadata()[largestField])
		if refused == sent && largest > sent {
			return &statusError{&etcdlock.StaleError{Token: sent, Largest: largest}, s}
		}
	}
	return err
}
