package cores_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine"
	"podlink/engine/cores"
)

func TestTheEngineLeavesAGoProgramsGOMAXPROCSAlone(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(cores.Copiers())) // from here, Tune would add one
	node, err := engine.NewNode(engine.Options{})
	require.NoError(t, err)
	defer node.Close()
	assert.Equal(t, cores.Copiers(), runtime.GOMAXPROCS(0))
}
