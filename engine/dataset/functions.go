package dataset

import (
	"context"
	"sync"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
)

// Request names a batch or a split for a Go function.
type Request struct {
	Epoch, Index int64
	// Key is the reader's, if the data set is keyed. It is valid during the call.
	Key tensor.Batch
	// Pool is that of Served.Pool.
	Pool *memory.Pool
}

func (t *Task) requestAt(i int) Request {
	r := Request{Epoch: t.Epoch, Index: t.Index + int64(i)*t.Stride, Pool: t.Pool()}
	if i < len(t.Keys) {
		r.Key = t.Keys[i]
	}
	return r
}

// ServeBatches is Serve with a function that hands over the batch of an index. Its context ends when
// the data set is closed.
func (s *Service) ServeBatches(name string, options ServeOptions, makeBatch func(context.Context, Request) (tensor.Batch, error)) (*Served, error) {
	options.Splits = false
	served, err := s.Serve(name, options)
	if err == nil {
		go served.run(func(ctx context.Context, t *Task) error {
			return t.fill(func(i int) (tensor.Batch, error) { return makeBatch(ctx, t.requestAt(i)) })
		}, func() {})
	}
	return served, err
}

// ServeSplits is Serve with a function that opens a split. Its context ends when the data set is closed.
func (s *Service) ServeSplits(name string, options ServeOptions, open func(context.Context, Request) (taskrunner.Iterator, error)) (*Served, error) {
	options.Splits = true
	served, err := s.Serve(name, options)
	if err == nil {
		splits := &openSplits{open: open}
		go served.run(splits.do, splits.closeAll)
	}
	return served, err
}

// run does tasks on the data set's number of goroutines until it is closed, and then calls done.
func (s *Served) run(do func(context.Context, *Task) error, done func()) {
	defer status.Recover(s.service.logBug)
	defer done()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	var threads sync.WaitGroup
	for range s.threads {
		threads.Go(func() {
			for t, err := s.NextTask(ctx); err == nil; t, err = s.NextTask(ctx) {
				func() {
					defer status.Recover(t.Finish)
					t.Finish(do(ctx, t))
				}()
			}
		})
	}
	<-s.stopped
	stop()
	threads.Wait()
}

func (t *Task) fill(next func(i int) (tensor.Batch, error)) error {
	for i, more := 0, true; more; i++ {
		batch, err := next(i)
		if err == nil {
			more, err = t.Put(batch)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// openSplits keeps the iterators of the streams between their tasks.
type openSplits struct {
	open      func(context.Context, Request) (taskrunner.Iterator, error)
	iterators sync.Map
}

func (o *openSplits) do(ctx context.Context, t *Task) (err error) {
	kept, _ := o.iterators.LoadAndDelete(t.Stream)
	iterator, isOpen := kept.(taskrunner.Iterator)
	if !isOpen && t.Count == 0 {
		return nil
	} else if !isOpen {
		if iterator, err = o.open(ctx, t.requestAt(0)); err != nil {
			return err
		}
	}
	goesOn := false
	defer func() {
		if goesOn {
			o.iterators.Store(t.Stream, iterator)
		} else {
			iterator.Close()
		}
	}()
	if t.Count > 0 {
		err = t.fill(func(int) (tensor.Batch, error) { return iterator.Next(ctx) })
		goesOn = err == nil
	}
	return err
}

func (o *openSplits) closeAll() {
	for _, iterator := range o.iterators.Range {
		iterator.(taskrunner.Iterator).Close()
	}
}
