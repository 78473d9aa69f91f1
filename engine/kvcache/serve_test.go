package kvcache

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/engine/wire"
)

var small = Layout{Tensors: 2, DType: tensor.Uint8, Shape: []int64{8, 16}}

// linked returns two services, and the near one's partner for the far one.
func linked(t testing.TB) (near, far *Service, p *partner) {
	near, far = NewService(rpctest.NewHub(t, "shm", rpctest.Options{})), NewService(rpctest.NewHub(t, "shm", rpctest.Options{}))
	t.Cleanup(near.Close)
	t.Cleanup(far.Close)
	p, err := near.meet(rpctest.Connect(t, near.hub, far.hub))
	require.NoError(t, err)
	return near, far, p
}

func added(t testing.TB, s *Service, name string, access Access) *entry {
	cache, err := Allocate(small)
	require.NoError(t, err)
	require.NoError(t, s.Add(name, cache, access))
	return cache.entry.Load()
}

func readBody(grant uint64, tensor, offset, size int) wire.Writer {
	var w wire.Writer
	w.U64(grant)
	w.Count(1)
	w.U32(uint32(tensor))
	w.U64(uint64(offset))
	w.U32(uint32(size))
	return w
}

func TestAPeerReachesOnlyWhatWasOffered(t *testing.T) {
	_, far, p := linked(t)
	hidden := added(t, far, "", ReadWrite)
	require.NoError(t, far.Hold("r", hidden.cache, []int64{5, 2, 3, 2}, time.Hour, nil))
	c, err := p.claim(t.Context(), "r")
	require.NoError(t, err)
	far.mu.Lock()
	claimant := far.holds["r"].sessions[0]
	far.mu.Unlock()

	tests := []struct {
		name string
		from *rpc.Session
		body []byte
		want status.Code
	}{
		{"two held blocks in a row", claimant, readBody(c.grant.id, 1, 32, 32), status.OK},
		{"a run that leaves the hold", claimant, readBody(c.grant.id, 1, 32, 33), status.PermissionDenied},
		{"a run across a gap", claimant, readBody(c.grant.id, 0, 48, 48), status.PermissionDenied},
		{"a block that is not held", claimant, readBody(c.grant.id, 0, 0, 16), status.PermissionDenied},
		{"past the end", claimant, readBody(c.grant.id, 0, 120, 16), status.OutOfRange},
		{"a tensor too many", claimant, readBody(c.grant.id, 2, 32, 16), status.OutOfRange},
		{"the cache's own id", claimant, readBody(c.cache, 0, 32, 16), status.NotFound},
		{"a peer that has not claimed", p.session, readBody(c.grant.id, 0, 32, 16), status.NotFound},
	}
	for _, tt := range tests {
		_, err := far.serveRead(tt.from, tt.body)
		require.Equal(t, tt.want, status.CodeOf(err), "%s: %v", tt.name, err)
	}

	src, err := p.open(t.Context(), c.cache, c.grant.id)
	require.NoError(t, err)
	require.Len(t, src.borrowed, 1, "only the board is lent")
}

func TestTheOwnerItselfRefusesAPushToAReadOnlyCache(t *testing.T) {
	near, far, p := linked(t)
	from, to := added(t, near, "from", ReadWrite), added(t, far, "to", ReadOnly)
	o := offer{destination: to.grant.id, source: from.grant.id, grant: from.grant.ticket}
	_, err := p.call(t.Context(), pushMethod, o.encode())
	require.Equal(t, status.PermissionDenied, status.CodeOf(err))
}

func TestAProcessThatIsNotThePeerIsNotTrusted(t *testing.T) {
	near, far, p := linked(t)
	from, to := added(t, far, "kv", ReadWrite), added(t, near, "", ReadWrite)
	from.cache.Bytes(1)[0] = 7
	remote, err := near.Remote(p.session.Peer(), "kv")
	require.NoError(t, err)
	src, err := remote.open(t.Context(), p)
	require.NoError(t, err)
	// A pid that was reused has other bytes at the peer's addresses.
	stranger, err := memory.AllocShared(boardSlots * slotBytes)
	require.NoError(t, err)
	defer stranger.Release()
	src.way.Store(int32(crossProcess))
	src.boardAddress = addressOf(stranger.Bytes())
	src.addresses = []uintptr{src.boardAddress, src.boardAddress}

	transfer, err := remote.Pull(Request{Local: to.cache, LocalBlocks: []int64{0}, RemoteBlocks: []int64{0}})
	require.NoError(t, err)
	require.NoError(t, transfer.Err())
	require.EqualValues(t, 7, to.cache.Bytes(1)[0])
	require.EqualValues(t, 1, near.meters.fallbacks.Value())
}

// FuzzMessages gives one record to every parser, and walks each plan that is accepted.
func FuzzMessages(f *testing.F) {
	_, far, p := linked(f)
	e := added(f, far, "kv", ReadWrite)
	list := side{blocks: []int32{1, 2, 7}, layers: Layers{0, 1}}
	var id wire.Writer
	id.U64(e.grant.id)
	opened, err := far.serveOpen(p.session, id)
	require.NoError(f, err)
	opened.Release()
	f.Add(opened.Body)
	f.Add([]byte((&offer{grant: e.grant.ticket, plan: plan{from: list, to: list}}).encode()))
	f.Add([]byte(readBody(0, 1, 16, 32)[8:]))
	f.Add([]byte("\x01\x03\x00\x00\x00tag"))
	f.Fuzz(func(t *testing.T, record []byte) {
		if src, err := readSource(rpc.Message{Body: record}); err == nil {
			require.NoError(t, src.check())
		}
		_, _ = readClaim(wire.NewReader(record), "")
		if o, err := readOffer(record); err == nil && o.plan.to.checkNoRepeats() == nil && o.plan.fit(small, small) == nil {
			steps, total := o.plan.steps(24), 0
			for step := range steps.count {
				for _, extent := range steps.extents(nil, step) {
					total += len(o.plan.destination(e.cache, extent))
				}
			}
			require.Equal(t, o.plan.bytes(), total)
		}
		for _, serve := range []func(*rpc.Session, []byte) (rpc.Message, error){
			far.serveFind, far.serveOpen, far.serveClosed, far.serveRead, far.serveClaim, far.serveSettle, far.serveDecline, far.serveNotify,
		} {
			for _, body := range [][]byte{record, append(id[:8:8], record...)} {
				reply, _ := serve(p.session, body)
				require.LessOrEqual(t, reply.Scatter.Len(), maxChunkBytes)
				reply.Release()
			}
		}
	})
}
