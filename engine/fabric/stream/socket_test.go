package stream

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/signal"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"podlink/engine/fabric"
	"podlink/engine/memory"
)

func socketPair(t *testing.T) (*SocketPipe, *net.TCPConn) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()
	near, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	far, err := listener.AcceptTCP()
	require.NoError(t, err)
	pipe, err := NewSocketPipe(near)
	require.NoError(t, err)
	require.NoError(t, near.SetDeadline(time.Now().Add(time.Minute)))
	t.Cleanup(func() {
		_ = pipe.Close()
		_ = far.Close()
	})
	return pipe, far
}

// The heartbeat would take a slow network for a dead one otherwise.
func TestALargeReadReturnsTheFewBytesThatCome(t *testing.T) {
	pipe, far := socketPair(t)
	room := make([]byte, 2*callBytes)
	for _, pause := range []time.Duration{0, time.Millisecond / 2, 20 * time.Millisecond} {
		for _, size := range []int{len(room), 10} {
			time.AfterFunc(pause, func() { _, _ = far.Write([]byte("few")) })
			n, err := pipe.Read([][]byte{room[:size]}, nil)
			require.NoError(t, err)
			assert.Equal(t, "few", string(room[:n]))
		}
	}
}

func keptMessage(t *testing.T, sizes ...int) fabric.Message {
	pool, random := memory.NewSharedPool(), rand.NewChaCha8([32]byte{})
	defer pool.Close()
	m := fabric.Message{Header: []byte("header"), Kept: true, Scatter: fabric.Scatter{Pieces: [][]byte{[]byte("sc"), []byte("atter")}}}
	for _, size := range sizes {
		b, err := pool.Alloc(size + 3)
		require.NoError(t, err)
		_, _ = random.Read(b.Bytes())
		m.Buffers = append(m.Buffers, b.Slice(3, size))
	}
	return m
}

func TestSplicedFramesEqualCopiedOnes(t *testing.T) {
	sizes := []int{minSpliceBytes, 0, 70, 3*callBytes + 5, minSpliceBytes + 1, minSpliceBytes - 1}
	var copied scriptedPipe
	connOver(&copied, false).(*conn).lanes[0].sendAndWait(keptMessage(t, sizes...), func(*outgoing) {})

	for name, spoil := range map[string]func(*outgoing){
		"spliced":          func(f *outgoing) { assert.Len(t, f.splices, 3) },
		"sendfile refused": func(f *outgoing) { f.splices[1].file = -1 },
	} {
		pipe, far := socketPair(t)
		l := connOver(pipe, false).(*conn).lanes[0]
		go func() {
			l.sendAndWait(keptMessage(t, sizes...), spoil)
			_ = pipe.Close()
		}()
		got, err := io.ReadAll(far)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(copied.written.Bytes(), got), name)
	}
}

func (l *lane) sendAndWait(m fabric.Message, change func(*outgoing)) {
	done := make(chan struct{})
	m.Done = func(error) { close(done) }
	f := l.conn.encode(kindMessage, m)
	change(f)
	l.send(f)
	<-done
}

func TestSplicingIntoABrokenSocketRaisesNoSignal(t *testing.T) {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, unix.SIGPIPE, unix.SIGALRM)
	defer signal.Stop(signals)
	pipe, _ := socketPair(t)
	require.NoError(t, pipe.Socket.(*net.TCPConn).CloseWrite())
	b := keptMessage(t, minSpliceBytes).Buffers[0]
	defer b.Release()
	segment, offset := b.Segment()
	_, err := pipe.writeFile(segment.FD(), offset, b.Len())
	require.ErrorIs(t, err, unix.EPIPE)
	require.NoError(t, unix.Kill(os.Getpid(), unix.SIGALRM)) // it comes after any SIGPIPE
	assert.Equal(t, unix.SIGALRM, <-signals)
}
