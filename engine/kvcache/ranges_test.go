package kvcache_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/kvcache"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

func (c cache) byRanges(ranges ...kvcache.Range) kvcache.Request {
	return kvcache.Request{Local: c.Cache, Ranges: append([]kvcache.Range{}, ranges...), Timeout: testkit.Timeout}
}

// scatteredRanges has more ranges than a step or a call takes, and one that is longer than both.
// Some continue the one before, some are empty, and some read the same bytes.
func scatteredRanges(sourceBytes int64) (ranges []kvcache.Range) {
	random, from, to := rand.New(rand.NewPCG(1, 2)), int64(0), int64(0)
	for i := range 3000 {
		size := random.Int64N(40)
		if i == 1500 {
			size = 1<<20 + 7
		}
		if i%5 != 0 {
			from, to = random.Int64N(sourceBytes-2<<20), to+random.Int64N(3)
		}
		ranges = append(ranges, kvcache.Range{Source: from, Destination: to, Bytes: size})
		from, to = from+size, to+size
	}
	ranges[7], ranges[2900] = ranges[2900], ranges[7]
	return ranges
}

func TestRangesMoveBetweenUnlikeCaches(t *testing.T) {
	onEveryPath(t, func(t *testing.T, p *pair) {
		near := p.addCache(t, p.near, "", bytesLayout(2, 3, 1<<20), kvcache.ReadWrite)
		far := p.addCache(t, p.far, "kv", kvcache.Layout{Tensors: 3, DType: tensor.Float32, Shape: []int64{5, 1 << 17}}, kvcache.ReadWrite)
		remote, ranges := p.remote(t, "kv"), scatteredRanges(5<<19)
		request := near.byRanges(ranges...)
		request.RemoteLayers = kvcache.Layers{First: 1, End: 3}
		apply := func(to, from [][]byte) {
			for layer := range 2 {
				for _, r := range ranges {
					copy(to[layer][r.Destination:][:r.Bytes], from[layer][r.Source:])
				}
			}
		}

		far.scramble(1)
		want := near.snapshot()
		apply(want, far.data[1:])
		require.NoError(t, outcome(remote.Pull(request)))
		require.True(t, near.equals(want), "the pull")

		near.scramble(2)
		want = far.snapshot()
		apply(want[1:], near.data)
		require.NoError(t, outcome(remote.Push(request)))
		require.True(t, far.equals(want), "the push")
	})
}

func TestBadRangesMoveNothing(t *testing.T) {
	p := newPair(t, "tcp", false)
	near, far, remote := p.caches(t, bytesLayout(2, 4, 16))
	far.fill(1)
	good := kvcache.Range{Source: 0, Destination: 0, Bytes: 8}
	for text, test := range map[string]struct {
		bad  kvcache.Range
		code status.Code
	}{
		"ends at byte 65 of the source":      {kvcache.Range{Source: 60, Destination: 8, Bytes: 5}, status.OutOfRange},
		"ends at byte 65 of the destination": {kvcache.Range{Source: 0, Destination: 64, Bytes: 1}, status.OutOfRange},
		"from offset -1":                     {kvcache.Range{Source: -1, Destination: 8, Bytes: 1}, status.OutOfRange},
		"of -1 bytes":                        {kvcache.Range{Source: 8, Destination: 8, Bytes: -1}, status.OutOfRange},
		"lies in no cache":                   {kvcache.Range{Source: 9, Destination: 9, Bytes: math.MaxInt64}, status.OutOfRange},
		"two ranges write to byte 7":         {kvcache.Range{Source: 0, Destination: 7, Bytes: 1}, status.InvalidArgument},
	} {
		request := near.byRanges(good, test.bad)
		for _, err := range []error{outcome(remote.Pull(request)), outcome(remote.Push(request))} {
			require.ErrorContains(t, err, text)
			require.Equal(t, test.code, status.CodeOf(err), text)
		}
	}
	both := near.everything()
	both.Ranges = []kvcache.Range{good}
	require.ErrorContains(t, outcome(remote.Pull(both)), "both blocks and byte ranges")
	require.ErrorContains(t, outcome(p.near.Caches().PullHeld(p.peer, "key", near.byRanges(good), false)), "pulled by blocks")
	require.ErrorContains(t, outcome(remote.Pull(near.byRanges(make([]kvcache.Range, kvcache.MaxRanges+1)...))), "the limit")
	require.NoError(t, outcome(remote.Pull(near.byRanges())))
	require.NoError(t, outcome(remote.Push(near.byRanges())))
	require.Equal(t, near.size(), near.count(0))
	require.Equal(t, far.size(), far.count(1))
}

func TestTheMostRangesFitAPush(t *testing.T) {
	p := newPair(t, "tcp", false)
	near, far, remote := p.caches(t, bytesLayout(1, 2, kvcache.MaxRanges))
	near.fill(1)
	ranges := make([]kvcache.Range, kvcache.MaxRanges)
	for i := range ranges {
		ranges[i] = kvcache.Range{Destination: 2 * int64(i), Bytes: 1}
	}
	require.NoError(t, outcome(remote.Push(near.byRanges(ranges...))))
	require.Equal(t, kvcache.MaxRanges, far.count(1))
}

func TestTheSideThatAcceptedStartsTransfers(t *testing.T) {
	p := newPair(t, "shm", true)
	layout := bytesLayout(2, 4, 16)
	near, far := p.addCache(t, p.near, "kv", layout, kvcache.ReadWrite), p.addCache(t, p.far, "", layout, kvcache.ReadWrite)
	near.scramble(1)
	peer, err := p.far.Caches().AcceptedPeer(p.near.ClusterID())
	require.NoError(t, err)
	require.NoError(t, outcome(testkit.Must(p.far.Caches().Remote(peer, "kv")).Pull(far.everything())))
	require.True(t, far.equals(near.data))

	_, err = p.near.Caches().AcceptedPeer(p.far.ClusterID())
	require.Equal(t, status.NotFound, status.CodeOf(err), "the link was dialed")
}
