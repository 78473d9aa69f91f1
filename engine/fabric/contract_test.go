package fabric_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/auto"
	"podlink/engine/fabric/tcp"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/tests/testkit/conntest"
)

// tooLargeToBuffer is more than the sockets of one lane can hold.
const tooLargeToBuffer = 48 << 20

func randomBytes(random *rand.Rand, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32())}).Read(data)
	return data
}

// cut splits data at random places, some of them the same.
func cut(random *rand.Rand, data []byte, pieces int) fabric.Scatter {
	ends := []int{0, len(data)}
	for range pieces - 1 {
		ends = append(ends, random.IntN(len(data)+1))
	}
	slices.Sort(ends)
	var scatter fabric.Scatter
	for i := range pieces {
		scatter.Pieces = append(scatter.Pieces, data[ends[i]:ends[i+1]])
	}
	return scatter
}

func TestMessagesArriveWholeHoweverEachSideCutsThem(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, newFabric func() fabric.Fabric) {
		near, far := pair(t, newFabric)
		pool := memory.NewSharedPool()
		defer pool.Close()
		const count = 120
		arrivals := make(chan received, count)
		serve(near, conntest.Ignore)
		serve(far, func(in fabric.Incoming) error {
			got := received{header: slices.Clone(in.Header()), scatter: make([]byte, in.ScatterLen())}
			random := rand.New(rand.NewPCG(1, uint64(got.header[0])))
			got.buffers, got.err = in.Read(cut(random, got.scatter, []int{1, 7, 3000}[random.IntN(3)]))
			arrivals <- got
			return nil
		})

		random := rand.New(rand.NewPCG(2, 2))
		size := func() int { return random.IntN([]int{1, 100, 70_000, 700_000}[random.IntN(4)]) }
		var sent [count]struct {
			header, scatter []byte
			buffers         [][]byte
		}
		for i := range sent {
			want := &sent[i]
			want.header, want.scatter = append([]byte{byte(i)}, randomBytes(random, size())...), randomBytes(random, size())
			m := fabric.Message{Header: want.header, Scatter: cut(random, want.scatter, []int{1, 7, 3000}[random.IntN(3)])}
			for range random.IntN(3) {
				want.buffers = append(want.buffers, randomBytes(random, size()))
				b, err := pool.Clone(want.buffers[len(want.buffers)-1])
				require.NoError(t, err)
				m.Buffers = append(m.Buffers, b)
			}
			near.Send(m)
		}
		for range count {
			got := <-arrivals
			require.NoError(t, got.err)
			want := sent[got.header[0]]
			require.True(t, bytes.Equal(want.header, got.header) && bytes.Equal(want.scatter, got.scatter), "message %d", got.header[0])
			require.True(t, slices.EqualFunc(want.buffers, got.buffers, func(data []byte, b memory.Buffer) bool { return bytes.Equal(data, b.Bytes()) }))
			memory.ReleaseAll(got.buffers)
		}
	})
}

func TestBareMessagesKeepTheirOrderAndAreConfirmedAfterTheyAreRead(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, newFabric func() fabric.Fabric) {
		near, far := pair(t, newFabric)
		assert.EqualValues(t, 77, far.Info().LinkToken)
		assert.Equal(t, near.Info().Local.Addr(), far.Info().Remote.Addr())
		sizes := []int{8, 1 << 20, 0, 1, 300_000, 0}
		arrivals := make(chan received, len(sizes))
		serve(near, conntest.Ignore)
		var last <-chan error
		for _, size := range sizes {
			last = conntest.Send(near, fabric.Message{Scatter: conntest.Whole(make([]byte, size)), Confirm: true})
		}
		assert.Empty(t, last, "confirmed before the peer was reading")
		serve(far, collect(arrivals))
		require.NoError(t, <-last)
		require.Len(t, arrivals, len(sizes))
		for _, size := range sizes {
			assert.Len(t, (<-arrivals).scatter, size)
		}
	})
}

func TestASenderCanTakeItsMemoryBackFromAStalledPeer(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, newFabric func() fabric.Fabric) {
		near, far := pair(t, newFabric)
		serve(near, conntest.Ignore)
		source := conntest.Whole(make([]byte, tooLargeToBuffer))
		source.Gate = new(memory.Gate)
		done := conntest.Send(near, fabric.Message{Header: []byte("big"), Scatter: source})
		source.Gate.Close()
		for i := 0; i < tooLargeToBuffer; i += 4096 {
			source.Pieces[0][i] = 0xee
		}

		arrivals := make(chan received, 1)
		serve(far, collect(arrivals))
		got := <-arrivals
		assert.ErrorIs(t, got.err, fabric.ErrWithdrawn)
		assert.Equal(t, -1, bytes.IndexByte(got.scatter, 0xee), "memory was read after its gate closed")
		assert.ErrorIs(t, <-done, fabric.ErrFenced)

		near.Send(fabric.Message{Scatter: conntest.Whole([]byte("next"))})
		assert.Equal(t, "next", string((<-arrivals).scatter))
	})
}

func TestNothingIsWrittenBehindAClosedGate(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, newFabric func() fabric.Fabric) {
		near, far := pair(t, newFabric)
		destination := conntest.Whole(make([]byte, tooLargeToBuffer))
		destination.Gate = new(memory.Gate)
		reading, outcomes := make(chan struct{}), make(chan error, 1)
		serve(near, conntest.Ignore)
		serve(far, func(in fabric.Incoming) error {
			if in.ScatterLen() > 0 {
				close(reading)
				_, err := in.Read(destination)
				outcomes <- err
			}
			return nil
		})
		near.Send(fabric.Message{Scatter: conntest.Whole(bytes.Repeat([]byte{1}, tooLargeToBuffer))})
		<-reading
		destination.Gate.Close()
		complete := destination.Pieces[0][tooLargeToBuffer-1] == 1
		clear(destination.Pieces[0])

		require.NoError(t, <-conntest.Send(near, fabric.Message{Confirm: true}))
		assert.Equal(t, -1, bytes.IndexByte(destination.Pieces[0], 1))
		if err := <-outcomes; !complete {
			assert.ErrorIs(t, err, fabric.ErrFenced)
		}
	})
}

func TestASmallMessageOvertakesALargeOne(t *testing.T) {
	near, far := pair(t, func() fabric.Fabric { return tcp.New(newConfig()) })
	smallArrived := make(chan struct{})
	serve(near, conntest.Ignore)
	serve(far, func(in fabric.Incoming) error {
		if in.ScatterLen() == 0 {
			close(smallArrived)
		}
		<-smallArrived
		return nil
	})
	large := conntest.Send(near, fabric.Message{Header: []byte("large"), Scatter: conntest.Whole(make([]byte, tooLargeToBuffer))})
	near.Send(fabric.Message{Header: []byte("small")})
	assert.NoError(t, <-large)
}

func TestCloseDeliversWhatWasSentAndSaysThatItIsMeant(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, newFabric func() fabric.Fabric) {
		near, far := pair(t, newFabric)
		arrivals := make(chan received, 2)
		nearEnded, farEnded := serve(near, conntest.Ignore), serve(far, collect(arrivals))
		near.Send(fabric.Message{Header: []byte("large"), Scatter: conntest.Whole(make([]byte, 200_000))})
		near.Send(fabric.Message{Header: []byte("small")})
		require.NoError(t, near.Close())
		assert.ErrorIs(t, <-farEnded, fabric.ErrPeerClosed)
		assert.ErrorIs(t, <-nearEnded, fabric.ErrClosed)
		assert.Len(t, arrivals, 2)
	})
}

func TestForceCloseFailsAndReleasesEverythingQueued(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, newFabric func() fabric.Fabric) {
		near, far := pair(t, newFabric)
		var released atomic.Int32
		var fates []<-chan error
		payload := make([]byte, tooLargeToBuffer)
		for i := range 6 {
			if i == 5 {
				require.NoError(t, near.ForceClose())
			}
			fates = append(fates, conntest.Send(near, fabric.Message{
				Header: []byte("x"), Confirm: i%2 == 0, Buffers: []memory.Buffer{memory.Wrap(payload, func() { released.Add(1) })},
			}))
		}
		for _, outcome := range fates {
			assert.Equal(t, status.Unavailable, status.CodeOf(<-outcome))
		}
		assert.EqualValues(t, len(fates), released.Load())
		err := <-serve(far, conntest.Ignore)
		assert.Equal(t, status.Unavailable, status.CodeOf(err))
		assert.False(t, errors.Is(err, fabric.ErrPeerClosed))
	})
}

func TestALentBufferIsNotReusedWhileItsBorrowerHasIt(t *testing.T) {
	near, far := pair(t, func() fabric.Fabric { return auto.NewShmOnly(newConfig()) })
	arrivals := make(chan received, 1)
	nearEnded := serve(near, conntest.Ignore)
	serve(far, collect(arrivals))
	pool := memory.NewSharedPool()
	lend := func(fill byte) (owned []byte, borrowed memory.Buffer) {
		b, err := pool.Clone(bytes.Repeat([]byte{fill}, 1<<20))
		require.NoError(t, err)
		near.Send(fabric.Message{Header: []byte("x"), Buffers: []memory.Buffer{b, memory.Wrap([]byte("private"), nil)}, LendOnly: true})
		got := <-arrivals
		require.NoError(t, got.err)
		assert.Zero(t, got.buffers[1].Len(), "a buffer that cannot be lent was copied")
		return b.Bytes(), got.buffers[0]
	}

	firstOwned, first := lend(1)
	firstOwned[0] = 7
	assert.EqualValues(t, 7, first.Bytes()[0], "the buffer was copied")
	_, second := lend(2)
	defer second.Release()
	first.Release()
	require.Eventually(t, func() bool {
		b, _ := pool.Alloc(1 << 20)
		if &b.Bytes()[0] != &firstOwned[0] {
			t.Cleanup(b.Release) // or it might be handed out ahead of the first for ever
			return false
		}
		b.Release()
		return true
	}, time.Minute, 10*time.Millisecond, "a buffer that was given back is not reused")

	require.NoError(t, far.ForceClose())
	require.Error(t, <-nearEnded)
	for range 20 {
		b, err := pool.Clone(make([]byte, 1<<20))
		require.NoError(t, err)
		defer b.Release()
	}
	pool.Close()
	assert.Equal(t, 1<<20, bytes.Count(second.Bytes(), []byte{2}))
}

func TestAutoTakesTheBestFabricThatBothSidesAllow(t *testing.T) {
	kinds := map[string]func() fabric.Fabric{
		"auto": func() fabric.Fabric { return auto.New(newConfig()) },
		"shm":  func() fabric.Fabric { return auto.NewShmOnly(newConfig()) },
		"tcp":  func() fabric.Fabric { return tcp.New(newConfig()) },
	}
	for _, tt := range []struct{ dialer, listener, fabric string }{
		{"auto", "auto", "inproc"}, {"auto", "shm", "shm"}, {"shm", "auto", "shm"}, {"auto", "tcp", "tcp"}, {"tcp", "auto", "tcp"},
		{"shm", "tcp", ""}, {"tcp", "shm", ""},
	} {
		t.Run(tt.dialer+" to "+tt.listener, func(t *testing.T) {
			listener := listen(t, kinds[tt.listener]())
			if tt.fabric == "" {
				_, err := kinds[tt.dialer]().Dial(t.Context(), fabric.Route{Remote: listener.Address()})
				assert.ErrorContains(t, err, "shm fabric")
				return
			}
			near, far := connect(t, kinds[tt.dialer](), listener, listener.Address())
			assert.Equal(t, tt.fabric, near.Info().Fabric)
			assert.Equal(t, tt.fabric, far.Info().Fabric)
			assert.Equal(t, listener.Address(), near.Info().Remote.String())
		})
	}
}

func TestAMessageThatItsReceiverRefusesIsNotConfirmed(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, newFabric func() fabric.Fabric) {
		near, far := pair(t, newFabric)
		serve(near, conntest.Ignore)
		serve(far, func(fabric.Incoming) error { return errors.New("the link is being dropped") })
		outcome := conntest.Send(near, fabric.Message{Scatter: conntest.Whole([]byte("last block")), Confirm: true})
		assert.Equal(t, status.Unavailable, status.CodeOf(<-outcome))
	})
}
