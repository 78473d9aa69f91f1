package conformance

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// loadTraces returns the scenarios of a file recorded from TensorFlow.
func loadTraces[Scenario any](t *testing.T, name string) []Scenario {
	t.Helper()
	var file struct {
		Format    int
		Scenarios []Scenario
	}
	loadVectors(t, name, &file)
	require.Equal(t, 1, file.Format, "format of %s", name)
	require.NotEmpty(t, file.Scenarios, "scenarios of %s", name)
	return file.Scenarios
}

// codeName is a status code as the traces spell it.
type codeName string

func codeNameOf(err error) codeName { return codeName(status.CodeOf(err).String()) }

func (n *codeName) UnmarshalText(text []byte) error {
	if *n = codeName(text); n.code() < 0 {
		return fmt.Errorf("%q is not a status code", text)
	}
	return nil
}

func (n codeName) code() status.Code {
	for code := status.OK; code <= status.Unauthenticated; code++ {
		if code.String() == string(n) {
			return code
		}
	}
	return -1
}

func (n codeName) err() error {
	if n.code() == status.OK {
		return nil
	}
	return status.Errorf(n.code(), "scripted failure")
}

// tracedTensor is a tensor by value. The traces write a scalar int64 as a number,
// a uint8 vector as {"bytes": n, "fill": b} and no tensor as null.
type tracedTensor struct {
	DType tensor.DType
	Shape []int64
	Data  []byte
}

func tracedScalar(n int64) tracedTensor {
	return tracedTensor{DType: tensor.Int64, Data: binary.NativeEndian.AppendUint64(nil, uint64(n))}
}

func (v *tracedTensor) UnmarshalJSON(text []byte) error {
	if string(text) == "null" {
		return nil
	}
	var n int64
	if json.Unmarshal(text, &n) == nil {
		*v = tracedScalar(n)
		return nil
	}
	var vector struct {
		Bytes uint32
		Fill  byte
	}
	err := json.Unmarshal(text, &vector)
	*v = tracedTensor{tensor.Uint8, []int64{int64(vector.Bytes)}, append([]byte(nil), bytes.Repeat([]byte{vector.Fill}, int(vector.Bytes))...)}
	return err
}

func traceTensor(t tensor.Tensor) tracedTensor {
	return tracedTensor{t.DType, t.Shape, append([]byte(nil), t.Data.Bytes()...)}
}

// liveTensors makes tensors and counts those not yet released. A released one
// is overwritten, so that a late read shows.
type liveTensors struct{ atomic.Int64 }

func (l *liveTensors) make(v tracedTensor) tensor.Tensor {
	l.Add(1)
	data := bytes.Clone(v.Data)
	return tensor.Tensor{DType: v.DType, Shape: v.Shape, Data: memory.Wrap(data, func() {
		for i := range data {
			data[i] ^= 0xff
		}
		l.Add(-1)
	})}
}
