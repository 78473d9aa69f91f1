package main

// #include "podlink/compilation_cache.h"
import "C"

import (
	"podlink/capi/internal/handle"
	"podlink/engine/pod"
)

var compilations = newHandles("compilation", (*pod.Compilation).Abandon)

// importFailure reads a status that must not be OK.
func importFailure(in *C.PodlinkError) error {
	failure := importError(required(in, "status"))
	if failure == nil {
		refuse("status is OK, but must be a failure")
	}
	return failure
}

//export goCompileIfKeyAbsent
func goCompileIfKeyAbsent(cache C.PodlinkCompilationCache, key *C.PodlinkCompilationKey, holder C.PodlinkRefHolder,
	uid *C.int64_t, cores *C.PodlinkCoreList, compile C.PodlinkCompileCallback, userData C.uintptr_t,
	timeout C.int64_t, cancel C.PodlinkCancellation, e *C.PodlinkError,
) C.PodlinkCode {
	return guard(e, func() error {
		keep := refKeeper(holder, uid, cores)
		required((*[0]byte)(compile), "compile")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		ref, err := compilationCache(cache).CompileIfKeyAbsent(ctx, importCompilationKey(key), func(c *pod.Compilation) error {
			borrowed := compilations.add(c)
			// The callback may have released it, against the rules.
			defer compilations.objects.Take(handle.Handle(borrowed))
			return callCompile(compile, userData, borrowed)
		})
		if err == nil {
			keep(ref)
		}
		return err
	})
}

//export goPodlinkCompilationBegin
func goPodlinkCompilationBegin(cache C.PodlinkCompilationCache, key *C.PodlinkCompilationKey, timeout C.int64_t, cancel C.PodlinkCancellation,
	entry *C.PodlinkEntryRef, out *C.PodlinkCompilation, e *C.PodlinkError,
) C.PodlinkCode {
	return guard(e, func() error {
		output(entry, "entry")
		output(out, "compilation")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		ref, compilation, err := compilationCache(cache).Begin(ctx, importCompilationKey(key))
		if ref != nil {
			*entry = entryRefs.add(ref)
		} else if compilation != nil {
			*out = compilations.add(compilation)
		}
		return err
	})
}

//export goPodlinkCompilationAddProgram
func goPodlinkCompilationAddProgram(h C.PodlinkCompilation, target C.PodlinkFetchTarget, in *C.PodlinkProgram, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		sizedInput(&in, "program")
		compilation := compilations.get(h)
		program, err := pod.NewProgram(
			hostBytes(in.data, in.size, "the program's data"),
			hostBytes(in.metadata, in.metadata_bytes, "the program's metadata"), bool(in.may_modify_variables))
		if err != nil {
			return err
		}
		return compilation.Add(pod.Target(target), program)
	})
}

//export goPodlinkCompilationComplete
func goPodlinkCompilationComplete(h C.PodlinkCompilation, out *C.PodlinkEntryRef, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "entry")
		ref, err := compilations.get(h).Complete()
		if err == nil {
			*out = entryRefs.add(ref)
		}
		return err
	})
}

//export goPodlinkCompilationFail
func goPodlinkCompilationFail(h C.PodlinkCompilation, failure, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		compilations.get(h).Fail(importFailure(failure))
		return nil
	})
}
