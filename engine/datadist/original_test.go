package datadist

import (
	"encoding/binary"
	"runtime"
	"testing"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"

	"podlink/engine/link"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
)

// original plays an LLM-DataDist node, one message at a time. It makes the vendor's
// calls itself, and shares no code with the packages under test.
type original struct {
	t       *testing.T
	library uintptr
	conn    *uintptr
	// refusals counts the receives that got AGAIN.
	refusals int
}

type hcclAddress struct {
	_    int32
	ip   [4]byte
	port uint16
	_    [22]byte
}

const hcclAgain = 20

// try makes one call. Its arguments are of type int or uintptr.
func (o *original) try(name string, arguments ...any) int32 {
	function, err := purego.Dlsym(o.library, "HcclRaw"+name)
	require.NoError(o.t, err)
	words := make([]uintptr, len(arguments))
	for i, argument := range arguments {
		switch value := argument.(type) {
		case int:
			words[i] = uintptr(value)
		case uintptr:
			words[i] = value
		}
	}
	result, _, _ := purego.SyscallN(function, words...)
	return int32(result)
}

// pin returns an address that is good until the test ends.
func pin[T any](o *original, p *T) uintptr {
	pinner := new(runtime.Pinner)
	pinner.Pin(p)
	o.t.Cleanup(pinner.Unpin)
	return uintptr(unsafe.Pointer(p))
}

func (o *original) poll(what string, done func() bool) {
	o.t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(50 * time.Microsecond) {
		require.True(o.t, time.Now().Before(deadline), "the original waits for ever for %s", what)
	}
}

func (o *original) call(name string, arguments ...any) {
	o.t.Helper()
	var result int32
	o.poll(name, func() bool { result = o.try(name, arguments...); return result != hcclAgain })
	require.Zero(o.t, result, name)
}

func (o *original) open(ip [4]byte) *uintptr {
	conn := new(uintptr)
	o.call("Open", pin(o, conn))
	o.t.Cleanup(func() { o.try("ForceClose", *conn) })
	o.call("Bind", *conn, pin(o, &hcclAddress{ip: ip, port: hcclPort}))
	return conn
}

func newOriginal(t *testing.T) (*original, node, *hccltest.Device) {
	network := hccltest.NewNetwork()
	library, err := purego.Dlopen(hccltest.New(t, network).Library, purego.RTLD_LAZY)
	require.NoError(t, err)
	device := hccltest.New(t, network)
	return &original{t: t, library: library}, hcclNode(t, device), device
}

// originalDecoder has linked to a prompt node under test.
func originalDecoder(t *testing.T) (*original, node, *hccltest.Device) {
	o, prompt, device := newOriginal(t)
	require.NoError(t, prompt.SwitchRole(pack(Prompt, promptIP, uint32(hcclPort))))
	o.conn = o.open(decoderIP)
	o.call("Connect", *o.conn, pin(o, &hcclAddress{ip: promptIP, port: hcclPort}))
	o.send(pack(decoderID))
	testkit.Eventually(t, func() bool { return prompt.hub.Links().Find(decoderID, false) != nil }, "the link is filed")
	return o, prompt, device
}

// originalPrompt has been linked to by a decoder under test.
func originalPrompt(t *testing.T) (*original, node, *hccltest.Device) {
	o, decoder, device := newOriginal(t)
	listener := o.open(promptIP)
	o.call("Listen", *listener, 1)
	linked := make(chan link.Code)
	go func() { linked <- decoder.linkRequest(linkOperator, hcclPort) }()
	o.conn = new(uintptr)
	o.call("Accept", *listener, pin(o, new(hcclAddress)), pin(o, o.conn))
	t.Cleanup(func() { o.try("ForceClose", *o.conn) })
	require.Equal(t, pack(decoderID), o.receive())
	require.Equal(t, link.OK, <-linked)
	return o, decoder, device
}

func (o *original) finish(request *uintptr) {
	o.t.Helper()
	finished, status := new(int32), new([5]int32)
	arguments := []any{1, pin(o, request), pin(o, finished), pin(o, new(int32)), pin(o, status)}
	o.poll("a request to finish", func() bool { o.call("TestSome", arguments...); return *finished == 1 })
	require.Zero(o.t, status[2], "the request's error")
}

// post starts to send a message.
func (o *original) post(data []byte) (request *uintptr) {
	request = new(uintptr)
	o.call("Isend", pin(o, &append(data, 0)[0]), len(data), 0, *o.conn, pin(o, request))
	return request
}

// send returns once the peer has received the messages.
func (o *original) send(messages ...[]byte) {
	o.t.Helper()
	for _, data := range messages {
		o.finish(o.post(data[:len(data):len(data)]))
	}
}

// probe waits for a message.
func (o *original) probe() (message *uintptr, size int) {
	o.t.Helper()
	found, status, count := new(int32), new([5]int32), new(int32)
	message = new(uintptr)
	arguments := []any{*o.conn, pin(o, found), pin(o, message), pin(o, status)}
	o.poll("a message", func() bool { o.call("Improbe", arguments...); return *found == 1 })
	o.call("GetCount", pin(o, status), 0, pin(o, count))
	return message, int(*count)
}

func (o *original) receive() []byte {
	o.t.Helper()
	return o.receiveAll(1)[0]
}

// receiveAll takes messages as the original does: it tests only once it has posted the
// last, or when a receive is refused.
func (o *original) receiveAll(count int) (messages [][]byte) {
	o.t.Helper()
	var untested []*uintptr
	testAll := func() {
		for _, request := range untested {
			o.finish(request)
		}
		untested = nil
	}
	for range count {
		message, size := o.probe()
		data, request := make([]byte, size+1), new(uintptr)
		arguments := []any{pin(o, &data[0]), size, 0, pin(o, message), pin(o, request)}
		if result := o.try("Imrecv", arguments...); result != 0 {
			require.EqualValues(o.t, hcclAgain, result)
			o.refusals++
			testAll()
			o.call("Imrecv", arguments...)
		}
		messages, untested = append(messages, data[:size]), append(untested, request)
	}
	testAll()
	return messages
}

// pullOnWire asks for (first block, bytes) pairs of model 0.
func pullOnWire(id int64, row, request uint64, paged uint32, messages []uint64, tensors ...uint64) []byte {
	packed := pack(id, row, request, none, uint64(0), paged, count(messages)/2, count(tensors), uint64(0), uint32(0), messages)
	for _, index := range tensors {
		packed = pack(packed, index, uint64(0))
	}
	return packed
}

func answerOnWire(request uint64, code int32, total uint32) []byte {
	return pack(request, uint64(0), code, total)
}

// pushOnWire offers layer 0 of cache 1 in (pieces in the message, offset, bytes) triples.
func pushOnWire(extent, messages uint64, pieces ...uint64) []byte {
	return pack([2]uint64{}, extent, messages, uint64(len(pieces)/3), int64(1), uint64(0), uint64(0), uint64(2), pieces)
}

// withField returns a copy of a message with one 8-byte field changed.
func withField(message []byte, offset int, value uint64) []byte {
	changed := pack(message)
	binary.LittleEndian.PutUint64(changed[offset:], value)
	return changed
}
