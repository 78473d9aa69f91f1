package main

// #include "podlink/task_runner.h"
import "C"

import "podlink/engine/taskrunner"

var runners = newHandles("task runner", func(r taskrunner.Runner) error {
	r.Close()
	return nil
})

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

func importRequest(in *C.PodlinkGetElementRequest) (request taskrunner.Request) {
	if in == nil {
		return request
	}
	sizedInput(in, "request")
	return taskrunner.Request{
		ConsumerIndex: int64(in.consumer_index), RoundIndex: int64(in.round_index),
		SkippedPreviousRound: bool(in.skipped_previous_round), AllowSkip: bool(in.allow_skip),
		TrainerID: C.GoString(in.trainer_id),
	}
}

//export goTaskRunnerGetNext
func goTaskRunnerGetNext(handle C.PodlinkTaskRunner, request *C.PodlinkGetElementRequest, timeout C.int64_t, cancellation C.PodlinkCancellation,
	out *C.PodlinkGetElementResult, e *C.PodlinkError,
) C.PodlinkCode {
	return guard(e, func() error {
		sizedOutput(out, "result")
		ctx, stop := callContext(timeout, cancellation)
		defer stop()
		result, err := runners.get(handle).GetNext(ctx, importRequest(request))
		if err != nil {
			return err
		}
		if !result.EndOfSequence && !result.Skip {
			out.components = exportBatch(result.Batch)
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
