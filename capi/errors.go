package main

/*
#include "bridge.h"

// ThreadSanitizer sees this write, and callbacks on other threads have written to the
// same room. CALL_HOST tells it that those writes are ordered.
static inline void copyText(char *to, size_t capacity, const char *text, size_t size) {
  CALL_HOST(podlink_copy_text(to, capacity, text, size));
}
*/
import "C"

import (
	"bytes"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"unsafe"

	"podlink/engine/status"
)

// guard runs the body of an export, and reports its error, refusal or panic.
func guard(out *C.PodlinkError, body func() error) (code C.PodlinkCode) {
	returned := false
	defer func() {
		if !returned { // recover is too slow to call every time
			code = report(out, panicError(recover()))
		}
	}()
	err := body()
	returned = true
	if err == nil {
		return C.PODLINK_OK
	}
	return report(out, err)
}

// attempt is guard for an export that returns something other than a
// PodlinkCode, and for Go code that reads what a host's callback gave it.
func attempt(body func() error) (err error) {
	returned := false
	defer func() {
		if !returned {
			err = panicError(recover())
		}
	}()
	err = body()
	returned = true
	return err
}

// refusal is how the argument helpers leave an export early.
type refusal struct{ error }

// refuse ends the enclosing guard or attempt with INVALID_ARGUMENT.
func refuse(format string, args ...any) {
	check(status.Errorf(status.InvalidArgument, format, args...))
}

// check ends the enclosing guard or attempt with err, unless it is nil. It is
// for faults in arguments, and so names the C function.
func check(err error) {
	if err != nil {
		leave(err)
	}
}

// leave is a separate function so that check is small enough to be inlined.
func leave(err error) {
	if name := publicName(); name != "" {
		err = status.Annotate(err, "%s", name)
	}
	panic(refusal{err})
}

// publicName finds the C function whose export is running, if there is one. It reads
// the stack, because that costs nothing in a call that succeeds.
func publicName() string {
	var callers [32]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers[:])])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		if name, ok := strings.CutPrefix(frame.Function, "main.go"); ok && name != "" && name[0] <= 'Z' {
			name, _, _ = strings.Cut(name, ".")
			return name
		}
	}
	return ""
}

func panicError(value any) error {
	if r, ok := value.(refusal); ok {
		return r.error
	}
	return status.Errorf(status.Internal, "bug in podlink: %v\n%s", value, debug.Stack())
}

// report describes err in out, which may be nil, and returns its code.
func report(out *C.PodlinkError, err error) C.PodlinkCode {
	if err == nil {
		return C.PODLINK_OK
	}
	described := status.From(err)
	if out != nil {
		out.code = C.PodlinkCode(described.Code)
		writeText(out._type[:], described.Type)
		writeText(out.message[:], described.Message)
	}
	return C.PodlinkCode(described.Code)
}

func writeText(field []C.char, text string) {
	text = strings.ReplaceAll(text, "\x00", `\x00`)
	C.copyText(&field[0], C.size_t(len(field)), (*C.char)(unsafe.Pointer(unsafe.StringData(text))), C.size_t(len(text)))
}

func readText(field []C.char) string {
	text, _, _ := bytes.Cut(unsafe.Slice((*byte)(unsafe.Pointer(&field[0])), len(field)), []byte{0})
	return string(text)
}

// importError reads a status that the host filled in. NULL and OK give nil.
func importError(in *C.PodlinkError) error {
	if in == nil || in.code == C.PODLINK_OK {
		return nil
	}
	return &status.Error{Code: status.Code(in.code), Message: readText(in.message[:]), Type: readText(in._type[:])}
}

var spareErrors = sync.Pool{New: func() any { return new(C.PodlinkError) }}

// callHost gives a host's callback room for an error, and converts its result.
func callHost(call func(*C.PodlinkError) C.PodlinkCode) error {
	room := spareErrors.Get().(*C.PodlinkError)
	defer spareErrors.Put(room)
	room.code, room._type[0], room.message[0] = C.PODLINK_OK, 0, 0
	room.code = call(room)
	if room.code != C.PODLINK_OK && room.message[0] == 0 {
		writeText(room.message[:], "the host's callback failed with "+status.Code(room.code).String())
	}
	return importError(room)
}

// showError runs use with err as a status, which is valid until use returns.
func showError(err error, use func(*C.PodlinkError)) {
	room := spareErrors.Get().(*C.PodlinkError)
	defer spareErrors.Put(room)
	room.code, room._type[0], room.message[0] = C.PODLINK_OK, 0, 0
	report(room, err)
	use(room)
}
