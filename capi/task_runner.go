package main

// #include "podlink/task_runner.h"
import "C"

import (
	"unsafe"

	"podlink/engine/taskrunner"
)

var runners = newHandles("task runner", taskrunner.Runner.Close)

//export goTaskRunnerCreate
func goTaskRunnerCreate(config *C.PodlinkWorkerConfig, def *C.PodlinkTaskDef, source C.PodlinkSource, out *C.PodlinkTaskRunner, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "runner")
		config, def := optionsInput(config, "config"), optionsInput(def, "task")
		task := taskrunner.Task{UseCrossTrainerCache: bool(def.use_cross_trainer_cache), CacheBytes: int64(config.cross_trainer_cache_size_bytes)}
		if def.has_num_consumers || def.num_consumers != 0 {
			task.NumConsumers = new(int64(def.num_consumers))
		}
		options := taskrunner.Options{PrefetchElements: int(config.prefetch_elements), PrefetchBytes: int64(config.prefetch_bytes)}
		runner, err := taskrunner.Create(task, sources.get(source).Source, options)
		if err == nil {
			*out = runners.add(runner)
		}
		return err
	})
}

func importRequest(out *taskrunner.Request, in *C.PodlinkGetElementRequest) {
	if in == nil {
		return
	}
	sizedInput(&in, "request")
	out.ConsumerIndex, out.RoundIndex = int64(in.consumer_index), int64(in.round_index)
	out.SkippedPreviousRound, out.AllowSkip = bool(in.skipped_previous_round), bool(in.allow_skip)
	out.TrainerID = C.GoString(in.trainer_id)
}

//export goTaskRunnerGetNext
func goTaskRunnerGetNext(handle C.PodlinkTaskRunner, in *C.PodlinkGetElementRequest, timeout C.int64_t, cancellation C.PodlinkCancellation,
	out *C.PodlinkGetElementResult, e *C.PodlinkError,
) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "result")()
		var request taskrunner.Request
		importRequest(&request, in)
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		result, err := runners.get(handle).GetNext(ctx, request)
		if err != nil {
			return err
		}
		if !result.EndOfSequence && !result.Skip {
			out.components = *exportBatchList(unsafe.Slice(&result.Batch, 1)).batches // like exportBatch, but without copying the batch
		}
		out.element_index, out.end_of_sequence, out.skip = C.int64_t(result.Index), C.bool(result.EndOfSequence), C.bool(result.Skip)
		return nil
	})
}

//export goTaskRunnerCancel
func goTaskRunnerCancel(handle C.PodlinkTaskRunner, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		runners.get(handle).Cancel()
		return nil
	})
}

//export goPodlinkTaskRunnerStats
func goPodlinkTaskRunnerStats(handle C.PodlinkTaskRunner, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "json")
		*out = exportJSON(runners.get(handle).Stats())
		return nil
	})
}
