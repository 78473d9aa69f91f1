package feed

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

const (
	small = 8
	large = 100 << 10
)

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
	// afterBatch, if set, runs with the number of batches that readUpTo has had so far.
	afterBatch func(count int)
}

func (n *node) read(options ReadOptions, workers ...*node) testReader {
	var addresses []string
	for _, w := range workers {
		addresses = append(addresses, w.hub.Address())
	}
	r, err := n.Read("f", addresses, options)
	require.NoError(n.t, err)
	return testReader{Reader: r, t: n.t}
}

var plain = ReadOptions{ConnectTimeout: testkit.Timeout}

func consumer(index int) ReadOptions {
	return ReadOptions{Consumer: &index, ConnectTimeout: testkit.Timeout}
}

func trainer(id string) ReadOptions { return ReadOptions{Trainer: id, ConnectTimeout: testkit.Timeout} }

func soon(t *testing.T) context.Context { return testkit.Within(t, testkit.Timeout) }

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
		if r.afterBatch != nil {
			r.afterBatch(len(numbers))
		}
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

// cutting returns a reader that breaks one node's connection to another after every few hundred
// batches, while further deliveries are on their way.
func (r testReader) cutting(from, to *node) testReader {
	l := rpctest.Connect(r.t, from.hub, to.hub).Peer().Link()
	r.afterBatch = func(count int) {
		if count%300 == 1 {
			l.Reconnect()
		}
	}
	return r
}

func stepTogether(a, b testReader, steps int) (first, second []int) {
	for range steps {
		first, second = append(first, a.some(1)...), append(second, b.some(1)...)
	}
	return first, second
}

func sorted(lists ...[]int) []int { return slices.Sorted(slices.Values(slices.Concat(lists...))) }
