package conformance

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/taskrunner"
	"podlink/engine/tensor"
	"podlink/tests/fakeclock"
)

type runnerScenario struct {
	Name    string
	TaskDef struct {
		NumConsumers         *int64 `json:"num_consumers"`
		UseCrossTrainerCache bool   `json:"use_cross_trainer_cache"`
	} `json:"task_def"`
	WorkerConfig struct {
		CacheBytes int64 `json:"cross_trainer_cache_size_bytes"`
	} `json:"worker_config"`
	Source sourceScript
	Create struct {
		Code   codeName
		Runner string
	}
	Steps []struct {
		Op      string
		ID      string
		N       int
		Request runnerRequest
		Done    map[string]runnerResult
	}
}

type runnerRequest struct {
	ConsumerIndex        int64  `json:"consumer_index"`
	RoundIndex           int64  `json:"round_index"`
	SkippedPreviousRound bool   `json:"skipped_previous_round"`
	AllowSkip            bool   `json:"allow_skip"`
	TrainerID            string `json:"trainer_id"`
}

type runnerResult struct {
	Code          codeName
	Components    []tracedTensor
	ElementIndex  int64 `json:"element_index"`
	EndOfSequence bool  `json:"end_of_sequence"`
	Skip          bool
}

type sourceScript struct {
	Cardinality int64
	Items       []struct {
		Components []tracedTensor
		Error      codeName
		End        bool
	}
	Then string
	Gate *int
}

// scriptedIterator plays a sourceScript.
type scriptedIterator struct {
	sourceScript
	live   liveTensors
	pulls  int
	passes chan struct{} // one for each pull that the gate allows
	closed int
}

func (s *scriptedIterator) release(n int) {
	for range n {
		s.passes <- struct{}{}
	}
}

func (s *scriptedIterator) Next(ctx context.Context) (batch tensor.Batch, err error) {
	if s.Gate != nil {
		select {
		case <-s.passes:
		case <-ctx.Done():
			return batch, ctx.Err()
		}
	}
	pull := s.pulls
	s.pulls++
	components := []tracedTensor{tracedScalar(int64(pull))}
	switch scripted := pull < len(s.Items); {
	case scripted && s.Items[pull].End, !scripted && s.Then == "end":
		return batch, taskrunner.ErrEnd
	case scripted && s.Items[pull].Error != "":
		return batch, s.Items[pull].Error.err()
	case scripted:
		components = s.Items[pull].Components
	}
	for _, c := range components {
		batch.Tensors = append(batch.Tensors, s.live.make(c))
	}
	return batch, nil
}

func (s *scriptedIterator) Close() { s.closed++ }

func TestTaskRunner(t *testing.T) {
	for _, scenario := range loadTraces[runnerScenario](t, "task-runner.json") {
		t.Run(scenario.Name, func(t *testing.T) { fakeclock.Run(t, scenario.replay) })
	}
}

// settle lets the runner go idle, for long enough that any skip has happened.
// The clock is synctest's, so this takes no time and cannot be too short.
func settle() {
	time.Sleep(390 * time.Millisecond)
	synctest.Wait()
}

func runnerName(runner taskrunner.Runner) string {
	switch runner.(type) {
	case *taskrunner.FCFS:
		return "fcfs"
	case *taskrunner.Caching:
		return "caching"
	case *taskrunner.RoundRobin:
		return "round_robin"
	default:
		return ""
	}
}

func (s runnerScenario) replay(t *testing.T) {
	require.Contains(t, []string{"end", "count"}, s.Source.Then)
	it := &scriptedIterator{sourceScript: s.Source, passes: make(chan struct{}, 1<<30)}
	if it.Gate != nil {
		it.release(*it.Gate)
	}
	task := taskrunner.Task{NumConsumers: s.TaskDef.NumConsumers, UseCrossTrainerCache: s.TaskDef.UseCrossTrainerCache, CacheBytes: s.WorkerConfig.CacheBytes}
	runner, err := taskrunner.Create(task, taskrunner.Pull(it, it.Cardinality), taskrunner.Options{})
	if err == nil {
		defer runner.Close()
	}
	require.Equal(t, s.Create.Code, codeNameOf(err), "Create returned %v", err)
	require.Equal(t, s.Create.Runner, runnerName(runner))
	if err == nil {
		s.replaySteps(t, runner, it)
		runner.Close()
	}
	settle()
	require.Equal(t, 1, it.closed, "times the source was closed")
	require.Zero(t, it.live.Load(), "tensors left after Close")
}

func (s runnerScenario) replaySteps(t *testing.T, runner taskrunner.Runner, it *scriptedIterator) {
	var mu sync.Mutex
	done, blocked := map[string]runnerResult{}, 0
	settle()
	for i, step := range s.Steps {
		switch step.Op {
		case "get":
			blocked++
			go func() {
				result := traceResult(runner.GetNext(t.Context(), taskrunner.Request(step.Request)))
				mu.Lock()
				defer mu.Unlock()
				done[step.ID] = result
			}()
		case "release":
			it.release(step.N)
		case "cancel":
			runner.Cancel()
		default:
			t.Fatalf("step %d has the unknown operation %q", i, step.Op)
		}
		settle()
		mu.Lock()
		finished := done
		done = map[string]runnerResult{}
		mu.Unlock()
		require.Equal(t, step.Done, finished, "calls finished by step %d (%s %s)", i, step.Op, step.ID)
		blocked -= len(finished)
	}
	require.Zero(t, blocked, "calls still blocked at the end")
}

func traceResult(result taskrunner.Result, err error) runnerResult {
	if err != nil {
		return runnerResult{Code: codeNameOf(err)}
	}
	defer result.Release()
	components := []tracedTensor{}
	for _, t := range result.Tensors {
		components = append(components, traceTensor(t))
	}
	return runnerResult{"OK", components, result.Index, result.EndOfSequence, result.Skip}
}
