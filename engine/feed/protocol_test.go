package feed

import (
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

// sample is a message, and the bytes that every release has sent for it.
type sample struct {
	name, hex string
	check     func(t *testing.T)
	fuzz      func(t *testing.T, record []byte)
}

func sampleOf[T any](name string, layout call.Layout[T], value T, want string) sample {
	return sample{
		name: name, hex: want,
		check: func(t *testing.T) {
			m := testkit.Must(layout.Encode(value))
			assert.Equal(t, want, hex.EncodeToString(m.Body))
			assert.Equal(t, value, testkit.Must(layout.Decode(m)))
		},
		fuzz: func(t *testing.T, record []byte) {
			if read, err := layout.Decode(rpc.Message{Body: record}); err == nil {
				require.Equal(t, read, testkit.Must(layout.Decode(testkit.Must(layout.Encode(read)))))
			}
		},
	}
}

var (
	ninth = route{id: 9}

	samples = []sample{
		sampleOf("open", methodOpen.Request, opening{9, "train", crossTrainer, 3, "a"}, "090000000000000005000000747261696e02000000030000000100000061"),
		sampleOf("open's reply", methodOpen.Reply, 0x1122334455667788, "8877665544332211"),
		sampleOf("identify", methodIdentify.Request, "train", "05000000747261696e"),
		sampleOf("identify's reply", methodIdentify.Reply, 0x1122334455667788, "8877665544332211"),
		sampleOf("agree", methodAgree.Request, ballot{"train", 1, 2, 3, verdict{4, 5}},
			"05000000747261696e010000000000000002000000000000000300000004000000000000000500000000000000"),
		sampleOf("agree's reply", methodAgree.Reply, verdict{4, 5}, "04000000000000000500000000000000"),
		sampleOf("report", methodReport.Request, addressTo(ninth, report{1, 2, true, 3, 4, 5}),
			"090000000000000001000000000000000200000001030000000000000004000000000000000500000000000000"),
		sampleOf("leave", methodLeave.Request, addressTo(ninth, call.None{}), "0900000000000000"),
		sampleOf("wait reason", methodWaitReason.Request, addressTo(ninth, call.None{}), "0900000000000000"),
		sampleOf("wait reason's reply", methodWaitReason.Reply, "train", "05000000747261696e"),
		sampleOf("ping", methodPing.Request, call.None{}, ""),
		sampleOf("deliver's reply", methodDeliver.Reply, receipt{1, 2}, "0100000002000000"),
		sampleOf("recall", methodRecall.Request, addressTo(ninth, uint64(3)), "09000000000000000300000000000000"),
		sampleOf("clean end", methodEnd.Request, addressTo(ninth, ending{finished, 1, 2, nil}),
			"0900000000000000000000000100000000000000020000000000000000000000"),
		sampleOf("end with an error", methodEnd.Request, addressTo(ninth, ending{consumerLost, 1, 2, &status.Error{Code: status.DataLoss, Message: "bad", Type: "E"}}),
			"090000000000000003000000010000000000000002000000000000000f000000030000006261640100000045"),
	}
)

func TestMessagesKeepTheirReleasedBytes(t *testing.T) {
	for _, s := range samples {
		t.Run(s.name, s.check)
	}
}

func TestMethodsKeepTheirReleasedNames(t *testing.T) {
	assert.Equal(t,
		strings.Fields("feed.open feed.identify feed.agree feed.report feed.leave feed.holdup feed.ping feed.deliver feed.recall feed.end"),
		[]string{
			methodOpen.Name, methodIdentify.Name, methodAgree.Name, methodReport.Name, methodLeave.Name,
			methodWaitReason.Name, methodPing.Name, methodDeliver.Name, methodRecall.Name, methodEnd.Name,
		})
}

const skipBytes = "09000000000000000100000000000000020000000000000003000000"

func TestDeliveriesKeepTheirReleasedBytes(t *testing.T) {
	pool := memory.NewSharedPool()
	defer pool.Close()
	element := taskrunner.Element{Batch: tensor.Batch{
		Structure: "s", Tensors: []tensor.Tensor{{DType: tensor.Uint8, Shape: []int64{2}, Data: memory.Wrap([]byte{7, 8}, nil)}},
	}}
	tests := map[string]struct {
		header    header
		elements  []taskrunner.Element
		want      string
		packBytes int
	}{
		"a skip": {header{1, 2, 3}, nil, skipBytes, 0},
		"two batches": {
			header{1, 2, 0}, []taskrunner.Element{element, element},
			"09000000000000000100000000000000020000000000000000000000020000000100000073010000000108010200000000000000", 128,
		},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			m := testkit.Must(methodDeliver.Request.Encode(addressTo(ninth, deliveryRequest{header: tt.header, elements: tt.elements, pool: pool})))
			defer m.Release()
			assert.Equal(t, tt.want, hex.EncodeToString(m.Body))
			require.Len(t, m.Buffers, 1)
			assert.Equal(t, tt.packBytes, m.Buffers[0].Len())
			assert.Equal(t, tt.header, testkit.Must(methodDeliver.Request.Decode(m)).message.header)
		})
	}
}

func FuzzMessages(f *testing.F) {
	for kind, s := range samples {
		f.Add(uint8(kind), testkit.Must(hex.DecodeString(s.hex)))
	}
	f.Add(uint8(0), testkit.Must(hex.DecodeString(skipBytes)))
	f.Fuzz(func(t *testing.T, kind uint8, record []byte) {
		samples[int(kind)%len(samples)].fuzz(t, record)
		// FuzzUnpack covers the rest of a delivery.
		if m, err := methodDeliver.Request.Decode(rpc.Message{Body: record}); err == nil {
			require.LessOrEqual(t, m.message.skip, maxSkip)
		}
	})
}
