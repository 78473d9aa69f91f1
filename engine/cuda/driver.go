package cuda

import (
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"podlink/engine/status"
)

const library = "libcuda.so.1"

// driver is filled in by start, and never unloaded.
var driver struct {
	functions [functionCount]uintptr
	// ipcOpen takes a struct by value, which each processor passes in its own way.
	ipcOpen func(address *uint64, handle ipcHandle, flags uint32) int32
}

// start loads and initializes the driver. A forked child cannot use CUDA after that, so
// it runs only when the host asks for a GPU.
var start = sync.OnceValue(func() error {
	// The loader keeps its error text per thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	file, err := purego.Dlopen(library, purego.RTLD_LAZY|purego.RTLD_LOCAL)
	if err != nil {
		return status.Errorf(status.FailedPrecondition, "load CUDA: %w; it comes with NVIDIA's driver, which a container must be given", err)
	}
	for fn, symbol := range symbols {
		if driver.functions[fn], err = purego.Dlsym(file, symbol); err != nil {
			return status.Errorf(status.FailedPrecondition, "load CUDA: %s has no symbol %s; podlink needs a driver for CUDA 11.2 or later", library, symbol)
		}
	}
	purego.RegisterFunc(&driver.ipcOpen, driver.functions[cuIpcOpenMemHandle])
	if err := call(cuInit, 0); err != nil {
		return status.Errorf(status.FailedPrecondition, "start CUDA: %w; see whether nvidia-smi finds a GPU, and CUDA_VISIBLE_DEVICES hides none", err)
	}
	return nil
})

// result is a CUresult other than success.
type result int32

func (r result) Error() string {
	var name *byte
	if _, _, _ = purego.SyscallN(driver.functions[cuGetErrorName], uintptr(r), uintptr(unsafe.Pointer(&name))); name == nil {
		return fmt.Sprintf("CUDA error %d", int32(r))
	}
	return unix.BytePtrToString(name)
}

// try calls the driver and returns its result. Convert a pointer within the call's
// expression, which keeps it in place.
//
//go:uintptrescapes
func try(fn function, arguments ...uintptr) result {
	r, _, _ := purego.SyscallN(driver.functions[fn], arguments...)
	return result(int32(r))
}

// call is try for a caller that expects success.
//
//go:uintptrescapes
func call(fn function, arguments ...uintptr) error { return try(fn, arguments...).of(fn) }

// of turns the result of a function into an error, or nil.
func (r result) of(fn function) error {
	switch r {
	case success:
		return nil
	case errorOutOfMemory:
		return status.Errorf(status.ResourceExhausted, "%s: %w", symbols[fn], r)
	}
	return status.Errorf(status.Internal, "%s: %w", symbols[fn], r)
}
