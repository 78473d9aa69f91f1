package conformance

import (
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/respcache"
)

type cacheScenario struct {
	Name  string
	Steps []struct {
		Op        string
		ID        string
		RequestID int64 `json:"request_id"`
		StepID    int64 `json:"step_id"`
		Tensor    tracedTensor
		IsDead    bool `json:"is_dead"`
		Code      codeName

		Returned  bool
		Callbacks []cacheCallback
		Size      int
	}
}

type cacheCallback struct {
	ID     string
	Code   codeName
	Tensor tracedTensor
	IsDead bool `json:"is_dead"`
}

func TestResponseCache(t *testing.T) {
	for _, scenario := range loadTraces[cacheScenario](t, "response-cache.json") {
		t.Run(scenario.Name, scenario.replay)
	}
}

func (s cacheScenario) replay(t *testing.T) {
	var live liveTensors
	var ran []cacheCallback
	cache := respcache.New[respcache.TensorResponse](respcache.Limits{})
	for i, step := range s.Steps {
		ran = []cacheCallback{}
		switch step.Op {
		case "queue":
			_, duplicate := cache.Queue(step.RequestID, step.StepID, func(response respcache.TensorResponse, err error) {
				ran = append(ran, cacheCallback{step.ID, codeNameOf(err), traceTensor(response.Tensor), response.IsDead})
			})
			require.Equal(t, step.Returned, duplicate, "what step %d returned", i)
		case "finish":
			value := live.make(step.Tensor)
			cache.FinishID(step.RequestID, respcache.TensorResponse{Tensor: value, IsDead: step.IsDead}, step.Code.err())
			value.Release()
		case "erase":
			cache.Erase(step.RequestID)
		case "clean_step":
			cache.CleanStep(step.StepID)
		default:
			t.Fatalf("step %d has the unknown operation %q", i, step.Op)
		}
		require.Equal(t, step.Callbacks, ran, "callbacks of step %d (%s)", i, step.Op)
		require.Equal(t, step.Size, cache.Size(), "size after step %d (%s)", i, step.Op)
	}
	cache.Close()
	require.Zero(t, live.Load(), "tensors left after Close")
}
