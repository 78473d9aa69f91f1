package dataset

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/fabric/inproc"
	"podlink/engine/memory"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// label says which batch one is. For an index, at is 0.
type label struct{ epoch, index, at int64 }

const labelBytes = 24

// labelled returns a batch that starts and ends with a label.
func labelled(pool *memory.Pool, l label, size int) (tensor.Batch, error) {
	size = max(size, labelBytes)
	data, err := pool.Alloc(size)
	if err != nil {
		return tensor.Batch{}, err
	}
	for _, at := range []int{0, size - labelBytes} {
		_, _ = binary.Encode(data.Bytes()[at:], binary.LittleEndian, []int64{l.epoch, l.index, l.at})
	}
	return tensor.Batch{Tensors: []tensor.Tensor{{DType: tensor.Uint8, Shape: []int64{int64(size)}, Data: data}}}, nil
}

func labelOf(t require.TestingT, b tensor.Batch) label {
	data := b.Tensors[0].Data.Bytes()
	require.Equal(t, data[:labelBytes], data[len(data)-labelBytes:])
	number := func(i int) int64 { return int64(binary.LittleEndian.Uint64(data[8*i:])) }
	return label{number(0), number(1), number(2)}
}

func indexes(epoch int64, numbers ...int64) (labels []label) {
	for _, index := range numbers {
		labels = append(labels, label{epoch, index, 0})
	}
	return labels
}

func span(epoch, from, to int64) []label { return indexes(epoch, testkit.Range(from, to)...) }

// interleaved is the order of splits with those lengths, worked out apart from the engine.
func interleaved(epoch int64, lengths []int64, splits []int64, width int) (labels []label) {
	var turn []label
	for len(turn)+len(splits) > 0 {
		for ; len(turn) < width && len(splits) > 0; splits = splits[1:] {
			turn = append(turn, label{epoch, splits[0], 0})
		}
		next := turn[0]
		if turn = turn[1:]; next.at < lengths[next.index] {
			labels = append(labels, next)
			turn = append(turn, label{epoch, next.index, next.at + 1})
		}
	}
	return labels
}

// source describes a data set. It has splits if it has their lengths.
type source struct {
	length  int64
	lengths []int64
	size    int
	version string
	threads int
	// before runs ahead of each batch, and may block or fail.
	before func(ctx context.Context, l label) error
}

func (s source) all(epoch int64) []label {
	if s.lengths == nil {
		return span(epoch, 0, s.length)
	}
	return interleaved(epoch, s.lengths, testkit.Range(0, int64(len(s.lengths))), DefaultInterleave)
}

// onBothKinds runs a test with indexes and with splits, of about that many batches.
func onBothKinds(t *testing.T, batches int64, test func(*testing.T, source)) {
	t.Run("indexes", func(t *testing.T) { test(t, source{length: batches}) })
	t.Run("splits", func(t *testing.T) { test(t, source{lengths: []int64{batches / 2, batches / 4, batches / 4, 0}}) })
}

type node struct {
	*Service
	t testing.TB
}

func newNode(t testing.TB, fabric string) node {
	return newNodeAt(t, fabric, rpctest.Options{})
}

func newNodeAt(t testing.TB, fabric string, options rpctest.Options) node {
	n := node{NewService(rpctest.NewHub(t, fabric, options)), t}
	t.Cleanup(n.Close)
	return n
}

// server is a worker of the data set "data".
type server struct {
	node
	*Served
	source
	address string
	open    atomic.Int64 // splits

	mu    sync.Mutex
	calls []label
}

func (n node) serve(from source) *server {
	s := &server{node: n, source: from, address: n.hub.Address()}
	options := ServeOptions{Spec: Spec{Count: from.length, Version: from.version}, Threads: from.threads}
	if from.lengths == nil {
		s.Served = testkit.Must(n.ServeBatches("data", options, func(ctx context.Context, r Request) (tensor.Batch, error) {
			return s.make(ctx, r.Pool, label{r.Epoch, r.Index, 0})
		}))
		return s
	}
	options.Count = int64(len(from.lengths))
	s.Served = testkit.Must(n.ServeSplits("data", options, func(_ context.Context, r Request) (taskrunner.Iterator, error) {
		s.open.Add(1)
		return &splitIterator{s, r.Pool, label{r.Epoch, r.Index, 0}}, nil
	}))
	return s
}

func serve(t testing.TB, from source) *server { return newNode(t, inproc.Name).serve(from) }

func (s *server) make(ctx context.Context, pool *memory.Pool, l label) (tensor.Batch, error) {
	s.mu.Lock()
	s.calls = append(s.calls, l)
	s.mu.Unlock()
	if s.before != nil {
		if err := s.before(ctx, l); err != nil {
			return tensor.Batch{}, err
		}
	}
	return labelled(pool, l, s.size)
}

// madeIn returns the batches of an epoch that it was asked for.
func (s *server) madeIn(epoch int64) (labels []label) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.calls {
		if l.epoch == epoch {
			labels = append(labels, l)
		}
	}
	return labels
}

// crash cuts the worker off with no farewell.
func (s *server) crash() {
	_ = s.hub.StopListening()
	for _, l := range s.hub.Links().Links() {
		l.Reconnect()
	}
}

type splitIterator struct {
	server *server
	pool   *memory.Pool
	next   label
}

func (it *splitIterator) Next(ctx context.Context) (tensor.Batch, error) {
	l := it.next
	if l.at == it.server.lengths[l.index] {
		return tensor.Batch{}, taskrunner.ErrEnd
	}
	it.next.at++
	return it.server.make(ctx, it.pool, l)
}

func (it *splitIterator) Close() { it.server.open.Add(-1) }

func hang(ctx context.Context, _ label) error {
	<-ctx.Done()
	return ctx.Err()
}

func pausing(pause time.Duration) func(context.Context, label) error {
	return func(context.Context, label) error {
		time.Sleep(pause)
		return nil
	}
}

func addressesOfAll(workers []*server) (addresses []string) {
	for _, w := range workers {
		addresses = append(addresses, w.address)
	}
	return addresses
}

// open returns a reader that has heard from all the workers.
func (n node) open(options Options, workers ...*server) *Dataset {
	d := testkit.Must(n.Open("data", addressesOfAll(workers), options))
	awaitWorkers(n.t, d, len(workers))
	return d
}

func open(t testing.TB, options Options, workers ...*server) *Dataset {
	return newNode(t, inproc.Name).open(options, workers...)
}

func awaitWorkers(t testing.TB, d *Dataset, count int) {
	testkit.Eventually(t, func() bool {
		d.mu.Lock()
		defer d.mu.Unlock()
		return len(d.usable) == count
	})
}

func patient(t testing.TB) context.Context { return testkit.Within(t, testkit.Timeout) }

// takeUntil reads up to n batches, or all if n is negative, and returns the error that came instead of one.
func takeUntil(t testing.TB, p *Pass, n int) (labels []label, _ error) {
	for ctx := patient(t); len(labels) != n; {
		batch, err := p.Next(ctx)
		if err != nil {
			return labels, err
		}
		labels = append(labels, labelOf(t, batch))
		batch.Release()
	}
	return labels, nil
}

func take(t testing.TB, p *Pass, n int) []label {
	t.Helper()
	labels, err := takeUntil(t, p, n)
	require.NoError(t, err)
	return labels
}

// rest reads to the end, as a binding does.
func rest(t testing.TB, p *Pass) (labels []label) {
	t.Helper()
	for ctx := patient(t); ; {
		batches, err := p.Peek(ctx)
		if errors.Is(err, ErrEnd) {
			return labels
		}
		require.NoError(t, err)
		for _, batch := range batches {
			require.True(t, p.Take())
			labels = append(labels, labelOf(t, batch))
		}
		releaseBatches(batches)
	}
}

func stateOf(t testing.TB, d *Dataset) string { return string(testkit.Must(d.State(patient(t)))) }
