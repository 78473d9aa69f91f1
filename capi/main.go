// Command capi is libpodlink.so: the C interface of the engine. It checks and
// converts arguments, and holds no logic of its own.
//
// A public function Name is declared in include/podlink. A .c file here defines
// it as CALL_GO(goName(...)), which keeps a forked child out of Go, and goName
// runs its body inside guard.
package main

/*
#cgo CFLAGS: -I${SRCDIR}/../include -fvisibility=hidden
// Go's race detector has functions of these names with other arguments, which bridge.h must not call.
#cgo race CFLAGS: -D__tsan_acquire=podlink_absent_acquire -D__tsan_release=podlink_absent_release
#cgo LDFLAGS: -Wl,--wrap=mmap
#include "bridge.h"
#include "podlink/tensor.h"
*/
import "C"

func main() {}

//export goPodlinkPing
func goPodlinkPing() C.PodlinkCode { return C.PODLINK_OK }

//export goPodlinkPingCallback
func goPodlinkPingCallback(callback C.PodlinkReleaseFn, context C.uintptr_t) C.PodlinkCode {
	callWithContext(callback, context)
	return C.PODLINK_OK
}
