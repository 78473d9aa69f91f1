package hccl

import (
	"cmp"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"podlink/engine/status"
)

const (
	// DefaultLibrary is looked for on the loader's path.
	DefaultLibrary = "libhccd.so"
	// LibraryVariable names the environment variable that overrides DefaultLibrary.
	LibraryVariable = "PODLINK_HCCL_LIBRARY"
)

// library holds the vendor's entry points, and podlink's account of what the vendor keeps
// for the whole process. It is never unloaded, because the vendor's threads may outlive
// its last connection.
type library struct {
	functions [functionCount]uintptr
	regions   regions
	arena     arena
	claims    claims
}

// libraries goes by the loader's handle, since one file may have several names.
var libraries = struct {
	sync.Mutex
	byHandle map[uintptr]*library
}{byHandle: map[uintptr]*library{}}

func load(name string) (*library, error) {
	libraries.Lock()
	defer libraries.Unlock()
	// The loader keeps its error text per thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	name = cmp.Or(name, hostGetenv(LibraryVariable), DefaultLibrary)
	before := signalActions()
	file, err := purego.Dlopen(name, purego.RTLD_LAZY|purego.RTLD_LOCAL)
	if err != nil {
		return nil, status.Errorf(status.FailedPrecondition,
			"load the HCCL library %q: %w; CANN 8.5 and later install no %s on a host, and a device-side UDF cannot load podlink, "+
				"so use the fabric \"auto\" or \"tcp\" between hosts; CANN 8.1 has the file on aarch64, and %s can name it",
			name, err, DefaultLibrary, LibraryVariable)
	}
	if lib := libraries.byHandle[file]; lib != nil {
		return lib, nil
	}
	repairSignalActions(before)
	lib := new(library)
	for fn, symbol := range symbols {
		if lib.functions[fn], err = purego.Dlsym(file, symbol); err != nil {
			return nil, status.Errorf(status.FailedPrecondition,
				"load the HCCL library %q: it has no symbol %s; the raw connection API is in %s, not in libhccl.so", name, symbol, DefaultLibrary)
		}
	}
	libraries.byHandle[file] = lib
	return lib, nil
}

// hostGetenv reads the C environment. Go's copy misses what the host set after it started.
func hostGetenv(name string) string {
	symbol, err := purego.Dlsym(purego.RTLD_DEFAULT, "getenv")
	if err != nil {
		return ""
	}
	var getenv func(string) string
	purego.RegisterFunc(&getenv, symbol)
	return getenv(name)
}

// signalAction is the kernel's struct sigaction, on x86-64 and arm64.
type signalAction struct{ handler, flags, restorer, mask uint64 }

const (
	signalCount = 64
	sigIgnore   = 1
	saOnStack   = 0x08000000
)

func sigaction(signal int, set, get *signalAction) {
	// It fails only for signals that cannot be handled.
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(set)), uintptr(unsafe.Pointer(get)), signalCount/8, 0, 0)
}

func signalActions() (actions [signalCount + 1]signalAction) {
	for signal := 1; signal <= signalCount; signal++ {
		sigaction(signal, nil, &actions[signal])
	}
	return actions
}

// repairSignalActions moves the handlers that the vendor installed to the signal
// stack. On a goroutine's small stack they would corrupt memory.
func repairSignalActions(before [signalCount + 1]signalAction) {
	for signal, action := range signalActions() {
		if action != before[signal] && action.handler > sigIgnore && action.flags&saOnStack == 0 {
			action.flags |= saOnStack
			sigaction(signal, &action, nil)
		}
	}
}
