package main

/*
#cgo LDFLAGS: -Wl,--wrap=pthread_create
#include "podlink/core.h"
#include "threads.h"
*/
import "C"

import "podlink/engine/cores"

func init() {
	reserve := func(total int) bool { return bool(C.podlink_reserve_threads(C.int(total))) }
	cores.SupplyThreads(C.PODLINK_LEAST_THREADS, reserve)
}

//export goPodlinkSpareThreads
func goPodlinkSpareThreads(count *C.int64_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		*output(count, "count") = C.int64_t(cores.SpareThreads())
		return nil
	})
}
