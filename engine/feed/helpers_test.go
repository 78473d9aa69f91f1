package feed

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	patience = 30 * time.Second
	small    = 8
	large    = 100 << 10
)

type node struct {
	*Service
	t   *testing.T
	hub *rpc.Hub
}

func newNode(t *testing.T, fabricName string, options ...rpctest.Options) *node {
	hub := rpctest.NewHub(t, fabricName, append(options, rpctest.Options{})[0])
	n := &node{NewService(hub), t, hub}
	t.Cleanup(n.Close)
	return n
}

// vanish ends the node's links with no word from its feeds and readers, as a crash would.
func (n *node) vanish() {
	feeds, _ := n.members()
	for _, f := range feeds {
		f.mu.Lock()
		f.closed = true
		f.mu.Unlock()
	}
	n.hub.Close()
}

// numbered returns a batch whose first and last eight bytes hold a number.
func numbered(pool *memory.Pool, number, size int) tensor.Batch {
	data, err := pool.Alloc(size)
	if err != nil {
		panic(err)
	}
	binary.LittleEndian.PutUint64(data.Bytes(), uint64(number))
	binary.LittleEndian.PutUint64(data.Bytes()[size-8:], uint64(number))
	return tensor.Batch{Tensors: []tensor.Tensor{{DType: tensor.Uint8, Shape: []int64{int64(size)}, Data: data}}}
}

func numberOf(t *testing.T, b tensor.Batch) int {
	data := b.Tensors[0].Data.Bytes()
	assert.Equal(t, data[:8], data[len(data)-8:])
	return int(binary.LittleEndian.Uint64(data))
}

// counting yields the numbers from next up to end, and then last or the end.
type counting struct {
	next, end, size int
	pause           time.Duration
	last            error
	pool            *memory.Pool
}

func (c *counting) Next(ctx context.Context) (tensor.Batch, error) {
	if c.pause > 0 {
		select {
		case <-time.After(c.pause):
		case <-ctx.Done():
			return tensor.Batch{}, ctx.Err()
		}
	}
	if c.next++; c.next <= c.end {
		return numbered(c.pool, c.next-1, max(c.size, small)), nil
	}
	if c.next == c.end+1 && c.last != nil {
		return tensor.Batch{}, c.last
	}
	return tensor.Batch{}, taskrunner.ErrEnd
}

func (c *counting) Close() {}

func (n *node) serve(source counting, options ServeOptions) *Feed {
	source.pool = memory.NewSharedPool()
	options.Pool = source.pool
	f, err := n.Serve("f", taskrunner.Pull(&source, taskrunner.UnknownCardinality), options)
	require.NoError(n.t, err)
	return f
}

type testReader struct {
	*Reader
	t *testing.T
}

func (n *node) read(options ReadOptions, workers ...*node) testReader {
	var addresses []string
	for _, w := range workers {
		addresses = append(addresses, w.hub.Address())
	}
	r, err := n.Read("f", addresses, options)
	require.NoError(n.t, err)
	return testReader{r, n.t}
}

var plain = ReadOptions{ConnectTimeout: patience}

func consumer(index int) ReadOptions { return ReadOptions{Consumer: &index, ConnectTimeout: patience} }

func trainer(id string) ReadOptions { return ReadOptions{Trainer: id, ConnectTimeout: patience} }

func soon(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patience, time.Millisecond)
}

// readUpTo returns the numbers read, and the error that came before the limit, if any.
func (r testReader) readUpTo(limit int) (numbers []int, err error) {
	ctx := soon(r.t)
	for len(numbers) != limit {
		batch, err := r.Next(ctx)
		if err != nil {
			return numbers, err
		}
		numbers = append(numbers, numberOf(r.t, batch))
		batch.Release()
	}
	return numbers, nil
}

func (r testReader) some(n int) []int {
	r.t.Helper()
	numbers, err := r.readUpTo(n)
	require.NoError(r.t, err)
	return numbers
}

func (r testReader) rest() []int {
	r.t.Helper()
	numbers, err := r.readUpTo(-1)
	assert.True(r.t, errors.Is(err, ErrEnd), "the feed ended with %v", err)
	return numbers
}

func restOfAll(readers ...testReader) [][]int {
	results := make([][]int, len(readers))
	var reading sync.WaitGroup
	for i, r := range readers {
		reading.Go(func() { results[i] = r.rest() })
	}
	reading.Wait()
	return results
}

func span(from, to int) (numbers []int) {
	for ; from < to; from++ {
		numbers = append(numbers, from)
	}
	return numbers
}

// keepCutting breaks the link from one node to another, again and again, until the test ends.
func keepCutting(t *testing.T, from, to *node) {
	link := rpctest.Connect(t, from.hub, to.hub).Peer().Link()
	var cutting sync.WaitGroup
	t.Cleanup(cutting.Wait)
	cutting.Go(func() {
		for t.Context().Err() == nil {
			link.Reconnect()
			time.Sleep(30 * time.Millisecond)
		}
	})
}
