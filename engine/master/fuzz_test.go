package master

import (
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/tensor"
)

// recordCase fuzzes one layout. Each byte of sizes stands for a buffer that long.
type recordCase struct {
	body, sizes []byte
	check       func(t *testing.T, m rpc.Message)
}

func caseOf[T any](f *testing.F, l call.Layout[T], seed T) recordCase {
	m, err := l.Encode(seed)
	require.NoError(f, err)
	defer m.Release()
	c := recordCase{body: m.Body}
	for _, b := range m.Buffers {
		c.sizes = append(c.sizes, byte(b.Len()))
	}
	_, err = l.Decode(m)
	require.NoError(f, err)
	c.check = func(t *testing.T, m rpc.Message) {
		value, err := l.Decode(m)
		if err != nil {
			return
		}
		again, err := l.Encode(value)
		require.NoError(t, err)
		defer again.Release()
		require.Equal(t, string(m.Body), string(again.Body))
		require.Len(t, again.Buffers, len(m.Buffers))
	}
	return c
}

func FuzzRecords(f *testing.F) {
	names := []string{"a", "bc"}
	values := []Value{{Structure: "s", Tensors: []tensor.Tensor{{DType: tensor.Float32, Shape: []int64{1, 2}, Data: memory.Wrap(make([]byte, 8), nil)}}}}
	signature := Signature{names, names, names}
	cases := []recordCase{
		caseOf(f, codeCreateRequest, CreateSessionRequest{GraphDef: []byte("g"), Config: []byte("c"), DeviceFilters: names}),
		caseOf(f, codeCreateResponse, CreateSessionResponse{"s", 1}),
		caseOf(f, codeExtendRequest, ExtendSessionRequest{"s", []byte("g"), 1}),
		caseOf(f, codeRunStepRequest, RunStepRequest{Session: "s", Signature: signature, Values: values}),
		caseOf(f, codeResult, Result{values, []byte("m")}),
		caseOf(f, codePrepareRequest, PrepareRequest{Session: "s", Signature: signature}),
		caseOf(f, codePartialRunName, partialRunName{"s", "0"}),
		caseOf(f, codeDevices, HostDevices()),
		caseOf(f, codeResetRequest, ResetRequest{names, names}),
		caseOf(f, codeRunCallableRequest, RunCallableRequest{Callable{"s", 1}, values, 2}),
		caseOf(f, codeFunctionRequest, functionRequest{"f", values}),
	}
	for i, c := range cases {
		f.Add(uint8(i), c.body, c.sizes)
		f.Add(uint8(i), c.body[:len(c.body)-1], []byte{3, 3})
	}
	f.Fuzz(func(t *testing.T, which uint8, body, sizes []byte) {
		m := rpc.Message{Body: body}
		for _, size := range sizes {
			m.Buffers = append(m.Buffers, memory.Wrap(make([]byte, size), nil))
		}
		cases[int(which)%len(cases)].check(t, m)
	})
}

func FuzzDeviceName(f *testing.F) {
	for _, seed := range []string{"", "/", "/job:a/replica:0/task:12/device:GPU:3", "/cpu:*", "/job:*/device:TPU", "/task:99999999999", "job"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		name, ok := parseDeviceName(text)
		if !ok {
			return
		}
		written := ""
		for i, prefix := range []string{"/job:", "/replica:", "/task:", "/device:", ":"} {
			if written += prefix + name[i]; name[i] == "" {
				written += "*"
			}
		}
		if again, ok := parseDeviceName(written); len(written) <= maxDeviceNameBytes {
			require.True(t, ok, written)
			require.Equal(t, name, again)
		}
	})
}
