package hccl

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hccltest "podlink/tests/hccl"
)

// The other tests count on the stand-in to notice wrong calls. These make some.

const soloPeer = "127.0.0.1"

func rawConnection(t *testing.T) (*handle, *hccltest.Device) {
	s := newSide(t, hccltest.Solo, Config{})
	h, err := s.newHandle()
	require.NoError(t, err)
	t.Cleanup(func() { _ = h.close(fnForceClose) })
	require.NoError(t, h.open())
	for _, fn := range []function{fnBind, fnConnect} {
		require.NoError(t, h.callWithAddress(fn, netip.MustParseAddrPort(soloPeer+":1")))
	}
	return h, s.device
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

func TestStandinSaysAgainPast96SendsAndRunsOutOfRecords(t *testing.T) {
	h, device := rawConnection(t)
	for range 96 {
		require.Equal(t, success, rawSend(h, h.raw))
	}
	for range 2048 {
		require.Equal(t, again, rawSend(h, h.raw))
	}
	assert.Equal(t, []string{"request_pool_exhausted"}, device.Events()["misuse"])
	require.Equal(t, success, rawTest(h))
	assert.Zero(t, h.sends[0], "a finished request's slot is cleared")
}
