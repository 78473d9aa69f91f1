package kvcache

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/internal/call"
	"podlink/engine/internal/mover"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

var small = Layout{Tensors: 2, DType: tensor.Uint8, Shape: []int64{8, 16}}

// linked returns two services, and the near one's partner for the far one.
func linked(t testing.TB, fabric string) (near, far *Service, p *partner) {
	near, far = NewService(rpctest.NewHub(t, fabric, rpctest.Options{})), NewService(rpctest.NewHub(t, fabric, rpctest.Options{}))
	t.Cleanup(near.Close)
	t.Cleanup(far.Close)
	p, err := near.partnerFor(rpctest.Connect(t, near.hub, far.hub))
	require.NoError(t, err)
	return near, far, p
}

func added(t testing.TB, s *Service, name string, access Access) *entry {
	cache, err := Allocate(small)
	require.NoError(t, err)
	require.NoError(t, s.Add(name, cache, access))
	return cache.entry.Load()
}

func TestAPeerReachesOnlyWhatWasOffered(t *testing.T) {
	near, far, p := linked(t, "tcp")
	hidden, to := added(t, far, "", ReadWrite), added(t, near, "", ReadWrite)
	require.NoError(t, far.Hold("r", hidden.cache, []int64{5, 2, 3, 2}, time.Hour, nil))
	c, err := claimMethod.Call(t.Context(), p.session, "r")
	require.NoError(t, err)
	src, err := p.open(t.Context(), c.cache, c.grant.ID)
	require.NoError(t, err)

	tests := []struct {
		name                 string
		grant                mover.Grant
		tensor, offset, size int
		want                 status.Code
	}{
		{"two held blocks in a row", c.grant, 1, 32, 32, status.OK},
		{"a run that leaves the hold", c.grant, 1, 32, 33, status.PermissionDenied},
		{"a run across a gap", c.grant, 0, 48, 48, status.PermissionDenied},
		{"a block that is not held", c.grant, 0, 0, 16, status.PermissionDenied},
		{"past the end", c.grant, 0, 120, 16, status.OutOfRange},
		{"a tensor too many", c.grant, 2, 32, 16, status.OutOfRange},
		{"the cache's own id", src.grant, 0, 32, 16, status.NotFound},
	}
	for _, tt := range tests {
		extent := mover.Extent{From: mover.Place{Region: tt.tensor, Offset: tt.offset}, Size: tt.size, Count: 1}
		err := src.Copy(t.Context(), &mover.Job{Plan: mover.List{extent}, To: to.cache.regions, Grant: tt.grant})
		require.Equal(t, tt.want, status.CodeOf(err), "%s: %v", tt.name, err)
	}
	_, _, err = far.findGranted(p.session, c.grant.ID)
	require.ErrorIs(t, err, mover.ErrRevoked, "a peer that has not claimed")
}

func TestAGrantOfRangesCoversOnlyThem(t *testing.T) {
	s, _, _ := linked(t, "tcp")
	ranges := testkit.Must(newRangeList([]Range{{40, 0, 8}, {10, 8, 10}, {12, 20, 2}, {20, 30, 5}}))
	g := &grant{entry: added(t, s, "", ReadWrite), part: side{layers: Layers{1, 2}}, ranges: ranges}
	for offset := range 50 {
		for end := offset + 1; end <= 50; end++ {
			want := 10 <= offset && end <= 25 || 40 <= offset && end <= 48
			require.Equal(t, want, g.Covers(1, offset, end-offset), "bytes %d to %d", offset, end)
			require.False(t, g.Covers(0, offset, end-offset))
		}
	}
}

func TestACacheWithNoNameIsNotLent(t *testing.T) {
	_, far, p := linked(t, "shm")
	require.NoError(t, far.Hold("r", added(t, far, "", ReadWrite).cache, []int64{5}, time.Hour, nil))
	c, err := claimMethod.Call(t.Context(), p.session, "r")
	require.NoError(t, err)
	reply, err := p.session.Call(t.Context(), testkit.Must(openMethod.Prepare(p.session, c.grant.ID)))
	require.NoError(t, err)
	defer reply.Release()
	require.Len(t, reply.Buffers, 1, "only the grant table is lent")
}

func TestTheOwnerItselfRefusesAPushToAReadOnlyCache(t *testing.T) {
	near, far, p := linked(t, "shm")
	from, to := added(t, near, "from", ReadWrite), added(t, far, "to", ReadOnly)
	_, err := pushMethod.Call(t.Context(), p.session, offer{destination: to.grant.ID, source: from.grant.ID, grant: from.grant.Grant})
	testkit.RequireCode(t, status.PermissionDenied, err)
}

func TestReadOnlyMemoryIsImmutableWhateverTheAccess(t *testing.T) {
	s, _, _ := linked(t, "shm")
	cache, err := Wrap([]tensor.Tensor{{DType: tensor.Uint8, Shape: []int64{4}, Data: memory.WrapReadOnly(make([]byte, 4), nil)}})
	require.NoError(t, err)
	testkit.RequireCode(t, status.InvalidArgument, s.Add("", cache, Immutable+1), "kind of access")
	require.NoError(t, s.Add("", cache, ReadWrite))
	require.Equal(t, Immutable, cache.entry.Load().access)
}

func decode[T any](layout call.Layout[T], record []byte) (T, bool) {
	value, err := layout.Decode(rpc.Message{Body: record})
	return value, err == nil
}

// FuzzMessages gives one record to every parser and handler, and walks each plan that is accepted.
func FuzzMessages(f *testing.F) {
	_, far, p := linked(f, "shm")
	e := added(f, far, "kv", ReadWrite)
	list := side{blocks: []int32{1, 2, 7}, layers: Layers{0, 1}}
	id := testkit.Must(openMethod.Request.Encode(e.grant.ID)).Body
	description := testkit.Must(p.session.Call(f.Context(), rpc.Request{Method: openMethod.Name, Message: rpc.Message{Body: id}}))
	description.Release()
	f.Add(description.Body)
	f.Add(testkit.Must(pushMethod.Request.Encode(offer{grant: e.grant.Grant, plan: plan{from: list, to: list}})).Body)
	ranges := testkit.Must(newRangeList([]Range{{3, 60, 50}, {0, 0, 9}}))
	f.Add(testkit.Must(pushRangesMethod.Request.Encode(offer{grant: e.grant.Grant, plan: plan{ranges: ranges}})).Body)
	list.slice = []Slice{{Start: 9, Stop: 2, Step: -3}}
	f.Add(testkit.Must(pushPartsMethod.Request.Encode([]offer{{grant: e.grant.Grant, plan: plan{from: list, to: list}}})).Body)
	strided := testkit.Must(small.WithStrides([]int64{-1, 8}))
	f.Add(testkit.Must(openMethod.Reply.Encode(opened{Description: Description{Layout: strided}, grant: e.grant.Grant})).Body)
	f.Add(testkit.Must(renewMethod.Request.Encode(renewal{[]string{"r"}, time.Hour})).Body)
	f.Add([]byte("\x01\x03\x00\x00\x00tag"))
	f.Fuzz(func(t *testing.T, record []byte) {
		if o, ok := decode(openMethod.Reply, record); ok {
			require.NoError(t, o.check())
			require.GreaterOrEqual(t, o.spanBytes(), o.TensorBytes())
		}
		_, _ = decode(claimMethod.Reply, record)
		_, _ = decode(claimAllMethod.Reply, record)
		_, _ = decode(claimAllMethod.Request, record) // its handler may wait
		offers, ok := decode(pushPartsMethod.Request, record)
		if !ok {
			offers = nil
		}
		for _, layout := range []call.Layout[offer]{pushMethod.Request, pushRangesMethod.Request} {
			if o, ok := decode(layout, record); ok {
				offers = append(offers, o)
			}
		}
		for _, o := range offers {
			if o.plan.to.checkNoRepeats() == nil && o.plan.fit(small, small) == nil {
				total := 0
				for end := 0; end < o.plan.Bytes(); {
					var extents []mover.Extent
					extents, end = o.plan.Next(nil, end, 24, 1)
					require.Len(t, extents, 1)
					total += len(e.cache.Bytes(extents[0].To.Region)[extents[0].To.Offset:][:extents[0].Size])
				}
				require.Equal(t, o.plan.Bytes(), total)
			}
		}
		for _, method := range []string{
			findMethod.Name, openMethod.Name, closedMethod.Name, claimMethod.Name, settleMethod.Name, declineMethod.Name, notifyMethod.Name,
			declineSharedMethod.Name, renewMethod.Name,
		} {
			for _, body := range [][]byte{record, append(id[:8:8], record...)} {
				reply, err := p.session.Call(t.Context(), rpc.Request{Method: method, Message: rpc.Message{Body: body}})
				require.NotEqual(t, status.Internal, status.CodeOf(err), "%s: %v", method, err)
				reply.Release()
			}
		}
	})
}
