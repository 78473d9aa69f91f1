package status_test

import (
	"context"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"

	"podlink/engine/status"
)

func TestCodeOf(t *testing.T) {
	tests := []struct {
		name string
		err  error
		want status.Code
	}{
		{"nil is OK", nil, status.OK},
		{"a plain error is unknown", io.EOF, status.Unknown},
		{"wrapping keeps the code", fmt.Errorf("x: %w", status.Errorf(status.NotFound, "y")), status.NotFound},
		{"the outermost code wins", status.Errorf(status.Aborted, "%w", context.Canceled), status.Aborted},
		{"a context's deadline", context.DeadlineExceeded, status.DeadlineExceeded},
		{"a context's cancellation", context.Canceled, status.Cancelled},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) { assert.Equal(t, tt.want, status.CodeOf(tt.err)) })
	}
}

func TestAnnotateLeavesTheOriginalAlone(t *testing.T) {
	original := &status.Error{Code: status.DataLoss, Message: "bad row", Type: "ValueError"}
	annotated := status.From(status.Annotate(original, "read %q", "train"))
	assert.Equal(t, `read "train": bad row`, annotated.Message)
	assert.Equal(t, status.DataLoss, annotated.Code)
	assert.Equal(t, "ValueError", annotated.Type)
	assert.ErrorIs(t, annotated, original)
	assert.Equal(t, "bad row", original.Message)
	assert.NoError(t, status.Annotate(nil, "nothing"))
}

func TestFromContextPrefersTheCause(t *testing.T) {
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(status.Errorf(status.Unavailable, "peer died"))
	assert.Equal(t, status.Unavailable, status.CodeOf(status.FromContext(ctx)))

	ctx, stop := context.WithTimeout(t.Context(), 0)
	defer stop()
	assert.Equal(t, status.DeadlineExceeded, status.CodeOf(status.FromContext(ctx)))
}

func TestRecoverReportsAPanicAsInternal(t *testing.T) {
	var got error
	func() {
		defer status.Recover(func(err error) { got = err })
		panic("oops")
	}()
	assert.Equal(t, status.Internal, status.CodeOf(got))
	assert.ErrorContains(t, got, "oops")
}

func TestCodesHaveTheirGRPCNames(t *testing.T) {
	assert.Equal(t, "FAILED_PRECONDITION", status.Code(9).String())
	assert.Equal(t, "UNAUTHENTICATED", status.Code(16).String())
	assert.Equal(t, "CODE_17", status.Code(17).String())
}
