package hccl

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/tests/testkit"
	"podlink/tests/testkit/conntest"
)

// receiveInto serves a connection, and reads each message into the next scatter offered.
func receiveInto(t *testing.T, conn fabric.Conn) (destinations chan<- fabric.Scatter, outcomes <-chan error) {
	offered, results := make(chan fabric.Scatter, 1000), make(chan error, 1000)
	conntest.Serve(t, conn, func(in fabric.Incoming) error {
		select {
		case dst := <-offered:
			_, err := in.Read(dst)
			results <- err
		case <-t.Context().Done():
		}
		return nil
	})
	return offered, results
}

func TestMessagesArriveWholeAndInOrder(t *testing.T) {
	for name, native := range map[string]bool{"bare": false, "native": true} {
		t.Run(name, func(t *testing.T) {
			p := connect(t, Config{Native: native})
			conntest.Serve(t, p.near, conntest.Ignore)
			destinations, outcomes := receiveInto(t, p.far)
			sizes := rapid.OneOf(rapid.IntRange(0, 2*smallBytes), rapid.IntRange(0, 3*chunkBytes))
			pieces := rapid.SampledFrom([]int{1, 2, MaxPieces, MaxPieces + 1, 300})
			rapid.Check(t, func(t *rapid.T) {
				anyMemory := func(s side, size int) []byte {
					if size == 0 || rapid.Bool().Draw(t, "on the heap") {
						return make([]byte, size)
					}
					buffer := testkit.Must(s.Allocate(size))
					t.Cleanup(buffer.Release)
					return buffer.Bytes()
				}
				var (
					sent, got [][]byte
					done      []<-chan error
				)
				for _, size := range rapid.SliceOfN(sizes, 1, 6).Draw(t, "sizes") {
					data, room := testkit.Scramble(anyMemory(p.client, size)), anyMemory(p.server, size)
					done = append(done, send(p.near, cut(data, pieces.Draw(t, "source pieces"))))
					if rapid.Bool().Draw(t, "dropped") {
						destinations <- fabric.Scatter{}
						continue
					}
					destinations <- cut(room, pieces.Draw(t, "destination pieces"))
					sent, got = append(sent, data), append(got, room)
				}
				for _, outcome := range done {
					require.NoError(t, <-outcome)
					require.NoError(t, <-outcomes)
				}
				require.True(t, assert.ObjectsAreEqual(sent, got))
			})
		})
	}
}

func TestBareMessageIsOneVendorMessageWithNothingAdded(t *testing.T) {
	p := connect(t, Config{})
	p.client.device.Script()
	p.server.device.Script()
	destinations, outcomes := receiveInto(t, p.far)
	data := testkit.RandomBytes(256)
	for _, pieces := range []int{1, MaxPieces} {
		destinations <- cut(p.server.zeros(t, len(data)), pieces)
		require.NoError(t, testkit.Receive(t, send(p.near, whole(data, nil))))
		require.NoError(t, testkit.Receive(t, outcomes))
	}
	line := fmt.Sprintf("127.0.0.1 %x", data)
	assert.Equal(t, []string{line, line}, p.client.device.Events()["sent"])
	assert.Equal(t, []string{"127.0.0.2 256 1", "127.0.0.2 256 64"}, p.server.device.Events()["received"])
	stats := p.server.Stats()
	assert.EqualValues(t, 1, stats["HcclRawImrecv"].Count)
	assert.EqualValues(t, 1, stats["HcclRawImrecvScatter"].Count)
	accept := stats["HcclRawAccept"]
	assert.IsIncreasing(t, []float64{0, accept.MinSeconds, accept.MaxSeconds, accept.TotalSeconds})
}

func TestSendsArePipelinedAndFinishOnlyWhenReceived(t *testing.T) {
	p := connect(t, Config{})
	var done []<-chan error
	for i := range 3 * window {
		done = append(done, send(p.near, whole(bytes.Repeat([]byte{byte(i)}, 1000), nil)))
	}
	testkit.Eventually(t, func() bool { return p.client.Stats()["HcclRawTestSome"].Count > 10 })
	traffic := p.near.(*conn).Traffic()
	assert.Equal(t, []int64{window, 0, 0}, []int64{traffic["sends"], traffic["sends_again"], traffic["sends_completed"]})
	assert.Empty(t, done[0])

	destinations, outcomes := receiveInto(t, p.far)
	for i, outcome := range done {
		room := make([]byte, 1000)
		destinations <- whole(room, nil)
		require.NoError(t, testkit.Receive(t, outcomes))
		require.NoError(t, testkit.Receive(t, outcome))
		require.Equal(t, bytes.Repeat([]byte{byte(i)}, 1000), room)
	}
}

func TestAgainIsRetriedButNotInATightLoop(t *testing.T) {
	p := connect(t, Config{})
	p.client.device.Script("isend * 0 20")
	p.server.device.Script("imrecv * 0 20 20 20 0")
	destinations, outcomes := receiveInto(t, p.far)
	data, room := testkit.RandomBytes(1000), make([]byte, 1000)
	destinations <- whole(room, nil)
	start, done := time.Now(), send(p.near, whole(data, nil))
	testkit.Eventually(t, func() bool { return p.near.(*conn).Traffic()["sends_again"] >= 10 })
	assert.Greater(t, time.Since(start), 50*time.Millisecond)
	p.client.device.Script()
	require.NoError(t, testkit.Receive(t, done))
	require.NoError(t, testkit.Receive(t, outcomes))
	assert.Equal(t, data, room)
}

func TestFailedSend(t *testing.T) {
	for _, rule := range []string{"isend * 0 19", "test * 0 4", "test * 0 status_error", "test * 0 count_two", "isend * 0 99"} {
		t.Run(rule, func(t *testing.T) {
			p := connect(t, Config{})
			conntest.Serve(t, p.far, conntest.Ignore)
			p.client.device.Script(rule)
			require.Error(t, testkit.Receive(t, send(p.near, whole([]byte{0xff}, nil))))
			p.client.device.Script()
			require.NoError(t, testkit.Receive(t, send(p.near, whole([]byte{0xff}, nil))), "the connection survives a failed check")
		})
	}
	t.Run("of lent memory closes the connection, once", func(t *testing.T) {
		p := connect(t, Config{})
		p.client.device.Script("test * 0 4")
		require.ErrorContains(t, testkit.Receive(t, send(p.near, whole(testkit.RandomBytes(1000), nil))), "HcclRawTestSome gave HCCL_E_INTERNAL")
		require.NoError(t, p.near.Close())
		assert.Equal(t, []string{"127.0.0.1 true"}, p.client.device.Events()["closed"])
	})
	t.Run("to a peer that has closed", func(t *testing.T) {
		p := connect(t, Config{})
		require.NoError(t, p.far.ForceClose())
		require.ErrorContains(t, testkit.Receive(t, send(p.near, fabric.Scatter{})), "HCCL_E_ROCE_TRANSFER")
	})
}

func TestFailedReceiveEndsServe(t *testing.T) {
	for _, rule := range []string{"improbe * 0 4", "imrecv * 0 4", "test * 0 4", "test * 0 status_error", "test * 0 count_two"} {
		for _, size := range []int{1, 1000} {
			p := connect(t, Config{})
			p.server.device.Script(rule)
			send(p.near, whole(testkit.RandomBytes(size), nil))
			assert.Error(t, conntest.Serve(t, p.far, conntest.Ignore)(), "%s with %d bytes", rule, size)
		}
	}
}

func TestBareConnectionRefusesWhatItCannotCarry(t *testing.T) {
	p := connect(t, Config{})
	refused := make(chan error, 1)
	p.near.Send(fabric.Message{Header: []byte{1}, Done: func(err error) { refused <- err }})
	assert.Equal(t, status.FailedPrecondition, status.CodeOf(testkit.Receive(t, refused)))
	huge := fabric.Scatter{Pieces: make([][]byte, 2048)}
	huge.Pieces[0] = make([]byte, 1<<20)
	for i := range huge.Pieces {
		huge.Pieces[i] = huge.Pieces[0]
	}
	assert.Equal(t, status.ResourceExhausted, status.CodeOf(testkit.Receive(t, send(p.near, huge))))

	destinations, outcomes := receiveInto(t, p.far)
	destinations <- whole(make([]byte, 999), nil)
	require.NoError(t, testkit.Receive(t, send(p.near, whole(testkit.RandomBytes(1000), nil))), "what does not fit is dropped")
	assert.Equal(t, status.InvalidArgument, status.CodeOf(testkit.Receive(t, outcomes)))
}

func closeGate(t *testing.T, gate *memory.Gate) {
	closed := make(chan struct{})
	go func() {
		gate.Close()
		close(closed)
	}()
	testkit.Receive(t, closed)
}

func TestClosedDestinationIsLeftAloneAndTheConnectionStaysSound(t *testing.T) {
	for _, native := range []bool{false, true} {
		p := connect(t, Config{Native: native})
		conntest.Serve(t, p.near, conntest.Ignore)
		destinations, outcomes := receiveInto(t, p.far)
		var gate memory.Gate
		gate.Close()
		for _, shape := range [][2]int{{8, 1}, {1 << 20, 1}, {1 << 20, 100}} {
			room := make([]byte, shape[0])
			dst := cut(room, shape[1])
			dst.Gate = &gate
			destinations <- dst
			require.NoError(t, testkit.Receive(t, send(p.near, whole(testkit.RandomBytes(len(room)), nil))))
			require.ErrorIs(t, testkit.Receive(t, outcomes), fabric.ErrFenced)
			require.True(t, bytes.Equal(make([]byte, len(room)), room))
		}
	}
}

func TestGateClosesOnAReceiveThatNeverFinishes(t *testing.T) {
	p := connect(t, Config{})
	p.server.device.Script("imrecv * 0 pending")
	destinations, outcomes := receiveInto(t, p.far)
	var gate memory.Gate
	room := p.server.zeros(t, 1000)
	destinations <- whole(room, &gate)
	done := send(p.near, whole(testkit.RandomBytes(1000), nil))
	testkit.Eventually(t, func() bool { return p.far.(*conn).Traffic()["receives"] == 1 })
	closeGate(t, &gate)
	assert.Empty(t, p.server.device.State()["open"], "only a close ends a posted receive")
	assert.ErrorIs(t, testkit.Receive(t, outcomes), errFenceBroke)
	assert.Error(t, testkit.Receive(t, done))
	assert.Equal(t, make([]byte, 1000), room)
}

func TestGateClosesOnASendThatThePeerNeverTakes(t *testing.T) {
	p := connect(t, Config{})
	var gate memory.Gate
	done := send(p.near, whole(p.client.zeros(t, 1000), &memory.Gate{Parent: &gate}))
	closeGate(t, &gate)
	assert.Empty(t, p.client.device.State()["open"])
	assert.ErrorIs(t, testkit.Receive(t, done), errFenceBroke)
	destinations, outcomes := receiveInto(t, p.far)
	destinations <- whole(make([]byte, 1000), nil)
	assert.Error(t, testkit.Receive(t, outcomes), "the peer cannot read the memory any more")
}

func TestNoBareMessageFollowsOneThatWasFencedOff(t *testing.T) {
	p := connect(t, Config{})
	var gate memory.Gate
	gate.Close()
	assert.ErrorIs(t, testkit.Receive(t, send(p.near, whole(testkit.RandomBytes(1000), &gate))), fabric.ErrFenced)
	assert.Error(t, testkit.Receive(t, send(p.near, whole(testkit.RandomBytes(1000), nil))))
}

func TestCloseDoesNotWaitForAFrozenPeerAndEndsEverything(t *testing.T) {
	p := connect(t, Config{})
	ended := conntest.Serve(t, p.near, conntest.Ignore)
	var done []<-chan error
	for range 2 * window {
		done = append(done, send(p.near, whole(testkit.RandomBytes(1000), nil)))
	}
	require.NoError(t, p.near.Close())
	require.NoError(t, p.near.ForceClose())
	for _, outcome := range append(done, send(p.near, fabric.Scatter{})) {
		assert.ErrorIs(t, testkit.Receive(t, outcome), fabric.ErrClosed)
	}
	assert.ErrorIs(t, ended(), fabric.ErrClosed)
}

func TestIdleConnectionIsPolledSlowly(t *testing.T) {
	for name, native := range map[string]bool{"bare": false, "with heartbeats": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := connect(t, Config{Native: native, Config: stream.Config{Silence: 2 * time.Second}})
			conntest.Serve(t, p.near, conntest.Ignore)
			conntest.Serve(t, p.far, conntest.Ignore)
			require.NoError(t, testkit.Receive(t, send(p.near, fabric.Scatter{})))
			probes := func() int64 { return p.server.Stats()["HcclRawImprobe"].Count }
			time.Sleep(16 * idlePause)
			start, before := time.Now(), probes()
			time.Sleep(time.Second)
			assert.LessOrEqual(t, probes()-before, 2*int64(time.Since(start)/idlePause))
			require.NoError(t, testkit.Receive(t, send(p.near, fabric.Scatter{})))
		})
	}
}

func TestMovingBlocksAllocatesNothing(t *testing.T) {
	p := connect(t, Config{})
	const blocks = 1000
	src, dst := whole(p.client.zeros(t, 4096), new(memory.Gate)), cut(p.server.zeros(t, 4096), 4)
	var err error
	conntest.Serve(t, p.far, func(in fabric.Incoming) error {
		_, err := in.Read(dst)
		return err
	})
	done := make(chan error, blocks)
	message := fabric.Message{Scatter: src, Done: func(err error) { done <- err }}
	allocations := testing.AllocsPerRun(3, func() {
		for range blocks {
			p.near.Send(message)
		}
		for range blocks {
			err = <-done
		}
	})
	require.NoError(t, err)
	if !raceDetector { // which makes purego's pool drop what it is given
		assert.Less(t, allocations, blocks/10.0)
	}
}
