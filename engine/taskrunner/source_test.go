package taskrunner

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

func TestCreate(t *testing.T) {
	tests := []struct {
		name        string
		task        Task
		cardinality int64
		want        Runner
		code        status.Code
	}{
		{"nothing set", Task{CacheBytes: 5}, 3, &FCFS{}, status.OK},
		{"caching takes a finite source", Task{UseCrossTrainerCache: true}, 3, &Caching{}, status.OK},
		{"round-robin wins", Task{NumConsumers: new(int64(2)), UseCrossTrainerCache: true}, -1, &RoundRobin{}, status.OK},
		{"round-robin takes an unknown size", Task{NumConsumers: new(int64(1))}, -2, &RoundRobin{}, status.OK},
		{"round-robin refuses an empty source", Task{NumConsumers: new(int64(2))}, 0, nil, status.FailedPrecondition},
		{"no consumers", Task{NumConsumers: new(int64(0))}, -1, nil, status.InvalidArgument},
		{"negative consumers", Task{NumConsumers: new(int64(-3))}, 5, nil, status.InvalidArgument},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			simulate(t, func(w *world) {
				it := w.counter(-1)
				r, err := Create(tt.task, Pull(it, tt.cardinality), Options{})
				require.Equal(w, tt.code, status.CodeOf(err))
				require.IsType(w, tt.want, r)
				if caching, ok := r.(*Caching); ok {
					require.EqualValues(w, 10<<30, caching.budget)
				}
				if err == nil {
					r.Close()
					r.Close()
				}
				require.EqualValues(w, 1, it.closes.Load())
			})
		})
	}
}

func TestSourceServesOneRunner(t *testing.T) {
	simulate(t, func(w *world) {
		s := w.count(-1)
		first := w.fcfs(s)
		_, err := NewFCFS(s, Options{})
		require.Equal(w, status.FailedPrecondition, status.CodeOf(err))
		_, err = NewRoundRobin(s, 0, Options{})
		require.Error(w, err)
		w.expect("0@0", w.ask(first, Request{}))
	})
}

func TestPrefetchIsBounded(t *testing.T) {
	tests := []struct {
		name      string
		options   Options
		consumers *int64
		want      int
	}{
		{"by default", Options{}, nil, DefaultPrefetchElements},
		{"by elements", Options{PrefetchElements: 10}, nil, 10},
		{"by bytes", Options{PrefetchBytes: 24}, nil, 3},
		{"but holds one element", Options{PrefetchBytes: 1}, nil, 1},
		{"but holds one round", Options{PrefetchElements: 2, PrefetchBytes: 1}, new(int64(7)), 7},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			simulate(t, func(w *world) {
				it := w.counter(-1)
				r := w.own(Create(Task{NumConsumers: tt.consumers}, Pull(it, -1), tt.options))
				require.Equal(w, tt.want, r.Stats().PrefetchedElements)
				require.EqualValues(w, tt.want+1, it.pulls.Load())
			})
		})
	}
}

func TestBusyIsTheTimeSpentMakingElements(t *testing.T) {
	for _, kind := range []string{"pulled", "pushed"} {
		t.Run(kind, func(t *testing.T) {
			simulate(t, func(w *world) {
				it := &funcIterator{next: func(_ context.Context, pull int64) (tensor.Batch, error) {
					if time.Sleep(time.Second); pull == 5 {
						return tensor.Batch{}, ErrEnd
					}
					return w.number(pull), nil
				}}
				s := Pull(it, UnknownCardinality)
				if kind == "pushed" {
					s = Push(UnknownCardinality)
				}
				time.Sleep(time.Hour)
				r := w.own(NewFCFS(s, Options{PrefetchElements: 2, StopAtEnd: true}))
				if kind == "pushed" {
					go func() {
						defer s.End()
						for batch, err := it.Next(w.Context()); err == nil; batch, err = it.Next(w.Context()) {
							assert.NoError(w, s.Put(w.Context(), batch))
						}
					}()
				}
				time.Sleep(time.Second / 2)
				assert.Equal(w, time.Second/2, s.Busy(), "in the middle of an element")
				time.Sleep(time.Hour)
				assert.Equal(w, 3*time.Second, s.Busy(), "with two elements queued and one waiting for room")
				for range 6 {
					w.ask(r, Request{})
					time.Sleep(time.Hour)
				}
				assert.Equal(w, 6*time.Second, s.Busy(), "long after the end")
			})
		})
	}
}

func TestEndedSourceIsNotPulledFarAhead(t *testing.T) {
	simulate(t, func(w *world) {
		again, once := w.counter(3), w.counter(3)
		w.fcfs(Pull(again, 3))
		require.EqualValues(w, 5, again.pulls.Load())

		r := w.own(NewFCFS(Pull(once, 3), Options{StopAtEnd: true}))
		w.expect("0@0 1@1 2@2 end@3 end@4", w.askTimes(5, r, Request{})...)
		require.EqualValues(w, 4, once.pulls.Load())
	})
}

func TestStuckPullHoldsUpNeitherCancelNorClose(t *testing.T) {
	simulate(t, func(w *world) {
		told, unstick := make(chan struct{}), make(chan struct{})
		it := &funcIterator{next: func(ctx context.Context, _ int64) (tensor.Batch, error) {
			<-ctx.Done()
			close(told)
			<-unstick
			return w.number(1), nil
		}}
		r := w.fcfs(Pull(it, -1))
		start := time.Now()
		r.Cancel()
		<-told
		require.Zero(w, time.Since(start))
		r.Close()
		require.Zero(w, it.closes.Load(), "closed during a pull")
		close(unstick)
		synctest.Wait()
		require.EqualValues(w, 1, it.closes.Load())
	})
}

func TestPanicInIteratorBecomesAnError(t *testing.T) {
	simulate(t, func(w *world) {
		it := &funcIterator{next: func(context.Context, int64) (tensor.Batch, error) { panic("broken") }}
		r := w.fcfs(Pull(it, -1))
		w.expect("INTERNAL INTERNAL", w.askTimes(2, r, Request{})...)
		r.Close()
		require.EqualValues(w, 1, it.closes.Load())
	})
}

func TestPutWaitsForRoom(t *testing.T) {
	simulate(t, func(w *world) {
		s := Push(UnknownCardinality)
		r := w.own(NewFCFS(s, Options{PrefetchElements: 2}))
		w.put(s, 0, 1)
		third := w.number(2)
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		require.Equal(w, status.DeadlineExceeded, status.CodeOf(s.Put(ctx, third)))

		go func() {
			assert.NoError(w, s.Put(w.Context(), third, w.number(3)))
			assert.NoError(w, s.PutError(w.Context(), status.Errorf(status.DataLoss, "torn")))
			s.End()
			assert.Equal(w, status.FailedPrecondition, status.CodeOf(s.Put(w.Context())))
		}()
		w.expect("0@0 1@1 2@2 3@3 DATA_LOSS end@4 end@5", w.askTimes(7, r, Request{})...)
	})
}

func TestCancelStopsAWaitingProducer(t *testing.T) {
	simulate(t, func(w *world) {
		s := Push(UnknownCardinality)
		r := w.own(NewFCFS(s, Options{PrefetchElements: 1}))
		w.put(s, 0)
		time.AfterFunc(time.Second, r.Cancel)
		require.Equal(w, status.Cancelled, status.CodeOf(s.Put(w.Context())))
		<-s.Stopped()
	})
}

func TestProducerMayFinishBeforeTheRunnerExists(t *testing.T) {
	simulate(t, func(w *world) {
		s := Push(UnknownCardinality)
		w.put(s, 0)
		require.NoError(w, s.PutError(w.Context(), status.Errorf(status.DataLoss, "torn")))
		r := w.roundRobin(s, 1)
		w.expect("0@0 DATA_LOSS DATA_LOSS", w.ask(r, at(0, 0)), w.ask(r, at(0, 1)), w.ask(r, at(0, 2)))
	})
}

func TestReleaseMayUseTheRunner(t *testing.T) {
	simulate(t, func(w *world) {
		s, released := Push(UnknownCardinality), 0
		r := w.fcfs(s)
		for range 10 {
			data := memory.Wrap(nil, func() { released += 1 + r.Stats().Waiting })
			require.NoError(w, s.Put(w.Context(), tensor.Batch{Tensors: []tensor.Tensor{{Data: data}}}))
		}
		r.Cancel()
		require.Equal(w, 10, released)
	})
}

func TestPassedDeadlineOnlyForbidsWaiting(t *testing.T) {
	for _, task := range []Task{{}, {UseCrossTrainerCache: true}, {NumConsumers: new(int64(1))}} {
		simulate(t, func(w *world) {
			s := Push(UnknownCardinality)
			r := w.own(Create(task, s, Options{}))
			w.put(s, 7)
			late, stop := context.WithTimeout(w.Context(), 0)
			defer stop()
			cancelled, cancel := context.WithCancel(w.Context())
			cancel()
			require.Equal(w, "CANCELLED", describe(r.GetNext(cancelled, as("a"))))
			require.Equal(w, "7@0", describe(r.GetNext(late, as("a"))))
			require.Equal(w, "DEADLINE_EXCEEDED", describe(r.GetNext(late, Request{TrainerID: "a", RoundIndex: 1})))
		})
	}
}
