package call_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// sample has a field of every kind.
type sample struct {
	tiny    uint8
	short   uint16
	signed  int32
	long    int64
	bounded int
	flag    bool
	text    string
	bytes   []byte
	err     error
	list    []uint16
	tail    string
}

var sampleLayout call.Layout[sample] = func(c *call.Coder, s *sample) {
	call.U8(c, &s.tiny)
	call.U16(c, &s.short)
	call.U32(c, &s.signed)
	call.U64(c, &s.long)
	call.Bounded(c, &s.bounded, "the bounded field", 1, 9)
	call.Bool(c, &s.flag)
	call.Text(c, &s.text)
	call.Bytes(c, &s.bytes)
	call.Status(c, &s.err)
	call.List(c, &s.list, 2, 2, call.U16)
	if call.Optional(c, s.tail != "") {
		call.Rest(c, &s.tail)
	}
}

var full = sample{1, 2, -3, -4, 5, true, "t", []byte("b"), &status.Error{Code: status.NotFound, Message: "m", Type: "T"}, []uint16{6, 7}, "end"}

const fullBody = "\x01" + "\x02\x00" + "\xfd\xff\xff\xff" + "\xfc\xff\xff\xff\xff\xff\xff\xff" + "\x05\x00\x00\x00" + "\x01" +
	"\x01\x00\x00\x00t" + "\x01\x00\x00\x00b" + "\x05\x00\x00\x00\x01\x00\x00\x00m\x01\x00\x00\x00T" + "\x02\x00\x00\x00\x06\x00\x07\x00" + "end"

func TestEveryKindOfFieldHasItsBytesOnTheWire(t *testing.T) {
	assert.Equal(t, fullBody, string(testkit.Must(sampleLayout.Encode(full)).Body))
	assert.Equal(t, full, testkit.Must(sampleLayout.Decode(rpc.Message{Body: []byte(fullBody)})))

	short := full
	short.tail = ""
	assert.Equal(t, short, testkit.Must(sampleLayout.Decode(testkit.Must(sampleLayout.Encode(short)))), "an optional field may be absent")
}

func TestMalformedMessagesAreRefused(t *testing.T) {
	changed := func(from, to string) rpc.Message {
		return rpc.Message{Body: bytes.Replace([]byte(fullBody), []byte(from), []byte(to), 1)}
	}
	one := []memory.Buffer{memory.Wrap([]byte{1}, nil)}
	for want, err := range map[string]error{
		"a field needs 2 bytes":            testkit.ErrOf(sampleLayout.Decode(rpc.Message{Body: []byte{1, 2}})),
		"is 10, but must be from 1 to 9":   testkit.ErrOf(sampleLayout.Decode(changed("\xff\x05", "\xff\x0a"))),
		"is 0, but must be from 1 to 9":    testkit.ErrOf(sampleLayout.Decode(changed("\xff\x05", "\xff\x00"))),
		"has 3 items, but the limit is 2":  testkit.ErrOf(sampleLayout.Decode(changed("T\x02", "T\x03"))),
		"a list of 100 items does not fit": testkit.ErrOf(sampleLayout.Decode(changed("T\x02", "T\x64"))),
		"1 buffers are left over":          testkit.ErrOf(sampleLayout.Decode(rpc.Message{Body: []byte(fullBody), Buffers: one})),
		"a buffer is missing":              testkit.ErrOf(call.Layout[memory.Buffer](call.Buffer).Decode(rpc.Message{})),
		"1 bytes are left over":            testkit.ErrOf(call.Layout[call.None](nil).Decode(rpc.Message{Body: []byte{0}})),
	} {
		testkit.RequireCode(t, status.InvalidArgument, err, want)
	}
}

func TestAFailedEncodingKeepsNoReference(t *testing.T) {
	freed := false
	data := memory.Wrap([]byte{1}, func() { freed = true })
	var l call.Layout[[]uint16] = func(c *call.Coder, list *[]uint16) {
		call.Buffer(c, &data)
		call.List(c, list, 1, 2, call.U16)
	}
	testkit.RequireCode(t, status.ResourceExhausted, testkit.ErrOf(l.Encode([]uint16{1, 2})), "has 2 items")
	require.False(t, freed)
	data.Release()
	assert.True(t, freed)
}

func TestABodyIsNotOverwrittenByTheNextEncoding(t *testing.T) {
	m := call.Method[[]byte, call.None]{Request: call.Rest[[]byte]}
	for _, size := range []int{10, 1 << 20} {
		data := testkit.RandomBytes(size)
		first := testkit.Must(m.Prepare(nil, data))
		testkit.Must(m.Prepare(nil, make([]byte, size)))
		assert.True(t, bytes.Equal(data, first.Body), "%d bytes", size)
	}
}

func FuzzFields(f *testing.F) {
	f.Add([]byte(fullBody))
	f.Add([]byte(fullBody[:30]))
	f.Fuzz(func(t *testing.T, body []byte) {
		if value, err := sampleLayout.Decode(rpc.Message{Body: body}); err == nil {
			require.Equal(t, value, testkit.Must(sampleLayout.Decode(testkit.Must(sampleLayout.Encode(value)))))
		}
	})
}
