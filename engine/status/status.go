// Package status holds the canonical gRPC status codes and the error type that
// carries one through the engine, over a link and across the C boundary.
package status

import (
	"context"
	"errors"
	"fmt"
)

// Code classifies a failure. The values are those of gRPC.
type Code int32

// The canonical codes.
const (
	OK Code = iota
	Cancelled
	Unknown
	InvalidArgument
	DeadlineExceeded
	NotFound
	AlreadyExists
	PermissionDenied
	ResourceExhausted
	FailedPrecondition
	Aborted
	OutOfRange
	Unimplemented
	Internal
	Unavailable
	DataLoss
	Unauthenticated
)

var codeNames = [...]string{
	"OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS",
	"PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE",
	"UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED",
}

// String returns the name that gRPC gives the code, such as "NOT_FOUND".
func (c Code) String() string {
	if c < 0 || int(c) >= len(codeNames) {
		return fmt.Sprintf("CODE_%d", int32(c))
	}
	return codeNames[c]
}

// Error is a failure with a code.
type Error struct {
	Code    Code
	Message string
	// Type names the exception in the host's language, such as "ValueError",
	// when the failure came from the host's own code.
	Type string

	cause error
}

func (e *Error) Error() string { return e.Message }

// Unwrap returns the errors that a %w verb or Annotate wrapped.
func (e *Error) Unwrap() error { return e.cause }

// Errorf returns an error with the given code. The format may use %w.
func Errorf(code Code, format string, args ...any) error {
	cause := fmt.Errorf(format, args...)
	return &Error{Code: code, Message: cause.Error(), cause: cause}
}

// Annotate puts context before err's text and keeps its code and type. It
// returns nil for nil.
func Annotate(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	annotated := From(err)
	annotated.Message = fmt.Sprintf(format, args...) + ": " + annotated.Message
	return annotated
}

// From describes any non-nil error as a new *Error with the same text.
func From(err error) *Error {
	described := &Error{Code: Unknown, Message: err.Error(), cause: err}
	var coded *Error
	switch {
	case errors.As(err, &coded):
		described.Code, described.Type = coded.Code, coded.Type
	case errors.Is(err, context.DeadlineExceeded):
		described.Code = DeadlineExceeded
	case errors.Is(err, context.Canceled):
		described.Code = Cancelled
	}
	return described
}

// CodeOf returns OK for nil, and otherwise the code of From(err).
func CodeOf(err error) Code {
	if err == nil {
		return OK
	}
	return From(err).Code
}

// FromContext says why ctx, which must be done, ended.
func FromContext(ctx context.Context) error {
	switch cause := context.Cause(ctx); {
	case cause != ctx.Err(): //nolint:errorlint // identity tells whether a cause was given
		return cause
	case errors.Is(cause, context.DeadlineExceeded):
		return &Error{Code: DeadlineExceeded, Message: "the deadline passed", cause: cause}
	default:
		return &Error{Code: Cancelled, Message: "cancelled", cause: cause}
	}
}
