package datadist

import (
	"bytes"
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/link"
)

func TestALargePullThatIsGivenUpIsNotSentAndTheNextGoesThrough(t *testing.T) {
	prompt, decoder := linkedPair(t, "tcp")
	cache := allocation{id: 1, tensors: 2, shape: []int64{1, 4 << 20}}
	source, destination := prompt.make(cache), decoder.make(cache)
	pull := pulling{source: new(int64(1))}
	ctx, cancel := context.WithCancel(t.Context())
	gaveUp, served := make(chan struct{}), make(chan error, 2)
	prompt.hub.Links().SetService(func(op *link.Operation, request []byte) error {
		cancel()
		<-gaveUp
		err := prompt.serve(op, request)
		served <- err
		return err
	})
	require.Error(t, decoder.Pull(ctx, pull.pack()))
	close(gaveUp)

	require.NoError(t, decoder.pull(pull))
	require.True(t, slices.EqualFunc(source.tensors, destination.tensors, bytes.Equal))
	require.Error(t, <-served, "the first pull was served whole")
}
