package main

// #include "podlink/compilation_cache.h"
import "C"

import (
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/pod"
)

var (
	refHolders = newHandles("holder of cache references", (*pod.RefHolder).Close)
	entryRefs  = newHandles("reference to a cache entry", (*pod.Ref).Release)
)

func compilationCache(handle C.PodlinkCompilationCache) *pod.Cache {
	return resourceAs[*pod.Cache](handle, "compilation cache")
}

// keyBytes copies part of a key, after refusing a size that the engine would.
func keyBytes(p unsafe.Pointer, n C.size_t, name string, limit int) string {
	if n > C.size_t(limit) {
		refuse("%s has %d bytes, but the limit is %d; use a hash of it", name, n, limit)
	}
	return string(hostBytes(p, n, name))
}

// exportProgram gives the host p's reference.
func exportProgram(p pod.Program, out *C.PodlinkProgram) {
	code, metadata := p.Code(), p.Metadata()
	out.owner = own(code)
	out.data, out.size = address(code.Bytes()), C.size_t(code.Len())
	out.metadata, out.metadata_bytes = address(metadata.Bytes()), C.size_t(metadata.Len())
	out.may_modify_variables, out.is_empty = C.bool(p.MayModifyVariables), C.bool(p.IsEmpty())
}

// exportCores puts the list and its keys in one buffer. Metadata is not copied.
func exportCores(ref *pod.Ref) C.PodlinkCoreList {
	cores := ref.Cores()
	listBytes := len(cores) * C.sizeof_PodlinkCore
	room, err := memory.Alloc(listBytes + len(cores)*(len(ref.ProtoKey(len(cores)))+1))
	check(err)
	clear(room.Bytes())
	list, keys := unsafe.Slice((*C.PodlinkCore)(address(room.Bytes())), len(cores)), room.Bytes()[listBytes:]
	buffers := []memory.Buffer{room}
	for i, core := range cores {
		n, metadata := copy(keys, ref.ProtoKey(i)), core.Main.Metadata()
		list[i] = C.PodlinkCore{
			proto_key: (*C.char)(address(keys)), proto_key_bytes: C.size_t(n),
			metadata: address(metadata.Bytes()), metadata_bytes: C.size_t(metadata.Len()),
			may_modify_variables: C.bool(core.Main.MayModifyVariables), has_sharding: C.bool(!core.Sharding.IsEmpty()),
		}
		keys = keys[n+1:]
		if metadata.Len() > 0 {
			buffers = append(buffers, metadata.Retain())
		}
	}
	return C.PodlinkCoreList{cores: &list[0], count: C.size_t(len(list)), owner: own(buffers...)}
}

// refKeeper checks the arguments that say where a caller's reference goes, and
// returns the function that takes one over and puts it there.
func refKeeper(holder C.PodlinkRefHolder, uid *C.int64_t, cores *C.PodlinkCoreList) func(*pod.Ref) {
	output(uid, "uid")
	if cores != nil {
		output(cores, "cores")
	}
	keep := (*pod.Ref).KeepManually
	if holder != 0 {
		keep = refHolders.get(holder).Add
	}
	return func(ref *pod.Ref) {
		kept := false
		defer func() {
			if !kept {
				ref.Release()
			}
		}()
		*uid = C.int64_t(ref.UID())
		if cores != nil {
			*cores = exportCores(ref)
		}
		keep(ref)
		kept = true
	}
}

//export goPodlinkCompilationCacheCreate
func goPodlinkCompilationCacheCreate(budget C.int64_t, out *C.PodlinkCompilationCache, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "cache")
		cache, err := pod.NewCache(int64(budget), nil)
		if err == nil {
			*out = resources.add(cache)
		}
		return err
	})
}

//export goPodlinkCompilationCacheDisable
func goPodlinkCompilationCacheDisable(cache C.PodlinkCompilationCache, disabled C.bool, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		compilationCache(cache).SetCompilationDisabled(bool(disabled))
		return nil
	})
}

//export goPodlinkCompilationCacheStats
func goPodlinkCompilationCacheStats(cache C.PodlinkCompilationCache, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "json")
		*out = exportJSON(compilationCache(cache).Stats())
		return nil
	})
}

//export goMakePerStepRefHolder
func goMakePerStepRefHolder(cache C.PodlinkCompilationCache, out *C.PodlinkRefHolder, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "holder")
		holder, err := compilationCache(cache).MakePerStepRefHolder()
		if err == nil {
			*out = refHolders.add(holder)
		}
		return err
	})
}

//export goPodlinkEntryRefKeep
func goPodlinkEntryRefKeep(entry C.PodlinkEntryRef, holder C.PodlinkRefHolder, uid *C.int64_t, cores *C.PodlinkCoreList, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		keep := refKeeper(holder, uid, cores)
		ref, err := entryRefs.get(entry).Clone()
		if err == nil {
			keep(ref)
		}
		return err
	})
}

//export goTpuCompilationCacheRelease
func goTpuCompilationCacheRelease(cache C.PodlinkCompilationCache, uid C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error { return compilationCache(cache).Release(int64(uid)) })
}

//export goMarkEntryForEviction
func goMarkEntryForEviction(cache C.PodlinkCompilationCache, uid C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error { return compilationCache(cache).MarkEntryForEviction(int64(uid)) })
}

//export goTpuCompilationCacheLookup
func goTpuCompilationCacheLookup(cache C.PodlinkCompilationCache, key unsafe.Pointer, size C.size_t, out *C.PodlinkEntryRef, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "entry")
		ref, err := compilationCache(cache).Lookup(keyBytes(key, size, "proto_key", pod.MaxProtoKeyBytes))
		if err == nil {
			*out = entryRefs.add(ref)
		}
		return err
	})
}

//export goTpuCompilationCacheLookupByUid
func goTpuCompilationCacheLookupByUid(cache C.PodlinkCompilationCache, uid C.int64_t, index C.int32_t, out *C.PodlinkEntryRef, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "entry")
		ref, err := compilationCache(cache).LookupUID(int64(uid), int(index))
		if err == nil {
			*out = entryRefs.add(ref)
		}
		return err
	})
}

//export goGetKeysFromUid
func goGetKeysFromUid(cache C.PodlinkCompilationCache, uid C.int64_t, out *C.PodlinkCoreList, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "cores")
		ref, err := compilationCache(cache).LookupUID(int64(uid), 0)
		if err == nil {
			defer ref.Release()
			*out = exportCores(ref)
		}
		return err
	})
}

//export goCompilationCacheEntryRefGet
func goCompilationCacheEntryRefGet(entry C.PodlinkEntryRef, out *C.PodlinkProgram, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		defer sizedOutput(&out, "program")()
		program, err := entryRefs.get(entry).Get()
		if err == nil {
			exportProgram(program, out)
		}
		return err
	})
}

//export goToSubEntryRef
func goToSubEntryRef(entry C.PodlinkEntryRef, target C.PodlinkFetchTarget, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error { return entryRefs.get(entry).ToSubEntryRef(pod.Target(target)) })
}
