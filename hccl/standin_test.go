package hccl

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
)

// The other tests count on the stand-in to notice wrong calls. These make some.

const soloPeer = "127.0.0.1"

func rawConnection(t *testing.T) (*handle, *hccltest.Device) {
	s := newSide(t, hccltest.Solo, Config{})
	h, err := rawDial(t, s.Fabric, soloPeer, soloPeer)
	require.NoError(t, err)
	return h, s.device
}

func rawDial(t *testing.T, f *Fabric, local, remote string) (*handle, error) {
	h, err := f.newHandle()
	require.NoError(t, err)
	t.Cleanup(func() { _ = h.close(fnForceClose) })
	require.NoError(t, h.open())
	require.NoError(t, h.callWithAddress(fnBind, netip.MustParseAddrPort(local+":1")))
	return h, h.callWithAddress(fnConnect, netip.MustParseAddrPort(remote+":1"))
}

func rawSendOf(h *handle, data []byte) result {
	return h.call(fnIsend, startOf(data), uintptr(len(data)), typeInt8, h.raw, addressOf(&h.sends))
}

// rawReceive posts a receive of the next message.
func rawReceive(h *handle, pieces ...[]byte) result {
	_ = h.call(fnImprobe, h.raw, addressOf(&h.found), addressOf(&h.message), addressOf(&h.probed))
	for i, piece := range pieces {
		h.pieces[i], h.counts[i] = startOf(piece), int32(len(piece))
	}
	_, r := (&conn{handle: h}).postReceive(len(pieces))
	return r
}

func rawSend(h *handle, conn uintptr) result {
	return h.call(fnIsend, 0, 0, typeInt8, conn, addressOf(&h.sends))
}

func rawTest(h *handle) result {
	return h.call(fnTestSome, 1, addressOf(&h.sends), addressOf(&h.finished), addressOf(&h.indices), addressOf(&h.statuses))
}

func TestStandinReportsMisuse(t *testing.T) {
	closed := func(h *handle) uintptr {
		raw := h.raw
		_ = h.closeRaw(fnClose)
		return raw
	}
	scatter := func(h *handle, n uintptr) result {
		return h.call(fnImrecvScatter, addressOf(&h.pieces), addressOf(&h.counts), n, typeInt8, addressOf(&h.message), addressOf(&h.receive))
	}
	receive := func(h *handle, bytes uintptr) result {
		return h.call(fnImrecv, addressOf(&h.inbox), bytes, typeInt8, addressOf(&h.message), addressOf(&h.receive))
	}
	for misuse, call := range map[string]func(h *handle) result{
		"double_close":    func(h *handle) result { return h.call(fnForceClose, closed(h)) },
		"use_after_close": func(h *handle) result { return rawSend(h, closed(h)) },
		"null_handle":     func(h *handle) result { return h.call(fnClose, 0) },
		"wrong_handle":    func(h *handle) result { return rawSend(h, h.message) },
		"second_bind":     func(h *handle) result { return h.call(fnBind, h.raw, addressOf(&h.address)) },
		"unknown_memory":  func(h *handle) result { return h.call(fnUnregister, addressOf(&h.inbox)) },
		"bad_piece_count": func(h *handle) result { return scatter(h, MaxPieces+1) },
		"null_pointer":    func(h *handle) result { return scatter(h, 1) },
		"short_buffer":    func(h *handle) result { return receive(h, 7) },
		"stale_message": func(h *handle) result {
			message := h.message
			_ = receive(h, 8)
			h.message = message
			return receive(h, 8)
		},
		"stale_request": func(h *handle) result {
			_ = rawSend(h, h.raw)
			request := h.sends[0]
			_ = rawTest(h)
			h.sends[0] = request
			return rawTest(h)
		},
	} {
		t.Run(misuse, func(t *testing.T) {
			h, device := rawConnection(t)
			device.Inject(soloPeer, make([]byte, 8))
			require.Equal(t, success, h.call(fnImprobe, h.raw, addressOf(&h.found), addressOf(&h.message), addressOf(&h.probed)))
			assert.NotEqual(t, success, call(h))
			assert.Equal(t, []string{misuse}, device.Events()["misuse"])
		})
	}
}

func TestStandinFinishesSendsWithNoTestByTheReceiverAndKeepsItsLimits(t *testing.T) {
	p := connect(t, Config{})
	near, far := p.near.(*conn), p.far.(*conn)
	near.mu.Lock() // keeps the poller away
	defer near.unlock()
	far.mu.Lock()
	defer far.unlock()
	for range 512 {
		require.Equal(t, success, rawSend(near.handle, near.raw))
		require.Equal(t, success, rawReceive(far.handle, nil))
		require.Equal(t, success, rawTest(near.handle))
		require.Zero(t, near.sends[0], "a finished request's slot is cleared")
	}
	for range 96 {
		require.Equal(t, success, rawSend(near.handle, near.raw))
	}
	require.Equal(t, again, rawReceive(far.handle, nil))
	for range 2048 {
		require.Equal(t, again, rawSend(near.handle, near.raw))
	}
	assert.Equal(t, []string{"request_pool_exhausted"}, p.client.device.Events()["misuse"])
}

func TestStandinsRefusedSendCollects32Acknowledgements(t *testing.T) {
	h, _ := rawConnection(t)
	for _, accepted := range []int{96, 32, 32} {
		for range accepted {
			require.Equal(t, success, rawSend(h, h.raw))
		}
		require.Equal(t, again, rawSend(h, h.raw))
	}
}

func TestStandinsLeftoverMovesTheOldPages(t *testing.T) {
	for name, leave := range map[string]func(t *testing.T, h *handle, device *hccltest.Device, data []byte){
		"a scatter": func(t *testing.T, h *handle, device *hccltest.Device, data []byte) {
			device.Inject(soloPeer, data)
			require.Equal(t, success, rawReceive(h, data[:8], data[8:]))
		},
		"a refused send": func(t *testing.T, h *handle, device *hccltest.Device, data []byte) {
			device.Script("isend * 0 20 0")
			require.Equal(t, again, rawSendOf(h, data))
		},
		"a refused receive": func(t *testing.T, h *handle, device *hccltest.Device, data []byte) {
			device.Script("imrecv * 0 20 0")
			device.Inject(soloPeer, data)
			require.Equal(t, again, rawReceive(h, data))
		},
		"a close": func(t *testing.T, h *handle, _ *hccltest.Device, data []byte) {
			other := testkit.Must(rawDial(t, h.fabric, soloPeer, "127.0.0.9"))
			require.Equal(t, success, rawSendOf(other, data))
			require.NoError(t, other.closeRaw(fnClose))
		},
	} {
		t.Run(name, func(t *testing.T) {
			h, device := rawConnection(t)
			data := hccltest.Map(t, 16)
			copy(data, "old")
			require.Equal(t, success, h.call(fnRegister, startOf(data), 16))
			leave(t, h, device, data)
			require.Equal(t, success, h.call(fnUnregister, startOf(data)))
			require.Equal(t, []string{"16"}, device.State()["leftover"])
			sent := func(h *handle) []string {
				device.Script()
				require.Equal(t, success, rawSendOf(h, data[:3]))
				return device.Events()["sent"]
			}
			copy(data, "NEW")
			assert.Equal(t, []string{"127.0.0.1 4e4557"}, sent(h), "the pages are still the same")

			hccltest.Remap(t, data)
			assert.Equal(t, []string{"127.0.0.1 6f6c64"}, sent(h))
			device.Inject(soloPeer, []byte("lost"))
			require.Equal(t, success, rawReceive(h, data))
			assert.Equal(t, make([]byte, 16), data)
			assert.Equal(t, []string{"stale_registration"}, device.Events()["misuse"])

			require.NoError(t, h.closeRaw(fnClose))
			h = testkit.Must(rawDial(t, h.fabric, soloPeer, soloPeer))
			assert.Equal(t, []string{"127.0.0.1 000000"}, sent(h), "the next connection registers the address again")
			assert.Equal(t, []string{"16"}, device.State()["leftover"])
		})
	}
}

func TestStandinTriesOnlyTheNearestRegistration(t *testing.T) {
	h, device := rawConnection(t)
	data := hccltest.Map(t, 100)
	for _, part := range [][]byte{data, data[10:20]} {
		require.Equal(t, success, h.call(fnRegister, startOf(part), uintptr(len(part))))
	}
	require.Equal(t, success, rawSendOf(h, data[50:57]))
	assert.Equal(t, []string{"7"}, device.State()["leftover"])
	require.Equal(t, success, rawTest(h))
	assert.Empty(t, device.State()["leftover"], "a send that finishes gives its use back")

	for _, part := range [][]byte{data, data[10:20]} {
		require.Equal(t, success, h.call(fnUnregister, startOf(part)))
	}
	assert.EqualError(t, h.call(fnUnregister, startOf(data)), "HCCL_E_MEMORY")
	assert.Equal(t, []string{"memory_removed_twice"}, device.Events()["misuse"])
}

func TestStandinRefusesReadOnlyPages(t *testing.T) {
	h, device := rawConnection(t)
	data := hccltest.Map(t, 100)
	hccltest.MakeReadOnly(t, data)
	assert.Equal(t, success, h.call(fnRegister, startOf(data), 100))
	assert.NotContains(t, device.State()["registered"], "100")
	assert.Equal(t, internal, rawSendOf(h, data))
	device.Inject(soloPeer, bytes.Repeat([]byte{1}, 100))
	assert.Equal(t, internal, rawReceive(h, data))
	assert.Equal(t, badParameter, h.call(fnUnregister, startOf(data)))
}

func TestStandinFailsHandshakesOnASecondIPUntilTheFirstIsFree(t *testing.T) {
	first, _ := rawConnection(t)
	_, err := rawDial(t, first.fabric, "127.0.0.2", "127.0.0.8")
	assert.ErrorIs(t, err, badParameter)
	require.NoError(t, first.closeRaw(fnClose))
	_, err = rawDial(t, first.fabric, "127.0.0.2", "127.0.0.9")
	assert.NoError(t, err)
}
