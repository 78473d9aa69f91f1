package link

import (
	"errors"
	"fmt"

	"podlink/engine/status"
)

// Code is the answer to a packed request. The values are LLM-DataDist's.
type Code int32

// The codes that a device answers with.
const (
	OK                Code = 0
	TimedOut          Code = 1
	CacheNotFound     Code = 2
	Duplicate         Code = 3
	InvalidParameter  Code = 5
	NotLinked         Code = 7
	AlreadyLinked     Code = 8
	LinkFailed        Code = 9
	UnlinkFailed      Code = 10
	GoodbyeFailed     Code = 11
	BadEntryCount     Code = 12
	OutOfDeviceMemory Code = 14
	CacheKeyInUse     Code = 21
	CopyFailed        Code = 22
	CacheIDInUse      Code = 23
	LinksExist        Code = 24
	Busy              Code = 27
	Failed            Code = 1000
	HCCLFailed        Code = 1001
	BufferFailed      Code = 1002
	DriverFailed      Code = 1003
)

var codeNames = map[Code]string{
	OK: "success", TimedOut: "timed out", CacheNotFound: "cache not found", Duplicate: "duplicate entry",
	InvalidParameter: "invalid parameter", NotLinked: "not linked", AlreadyLinked: "already linked",
	LinkFailed: "link failed", UnlinkFailed: "unlink failed", GoodbyeFailed: "the peer was not told of the unlink",
	BadEntryCount: "bad entry count", OutOfDeviceMemory: "out of device memory", CacheKeyInUse: "cache key in use",
	CopyFailed: "copy failed", CacheIDInUse: "cache id in use", LinksExist: "links still exist", Busy: "link busy",
	Failed: "failed", HCCLFailed: "HCCL failure", BufferFailed: "buffer failure", DriverFailed: "driver failure",
}

// String describes the code in a few words.
func (c Code) String() string {
	if name, known := codeNames[c]; known {
		return name
	}
	return fmt.Sprintf("code %d", int32(c))
}

// Host returns the value that LLM-DataDist's host API shows for the code.
func (c Code) Host() uint32 {
	const base, failed = 0x5010B000, 0xFFFFFFFF
	switch {
	case c == OK:
		return 0
	case c > 0 && c < Failed:
		return base + uint32(c)
	default:
		return failed
	}
}

var (
	// ErrBusy refuses work on a link that is in use or being unlinked.
	ErrBusy = status.Errorf(status.FailedPrecondition, "the link is busy")
	// ErrUnlinked ends a link that was removed, and the work on it.
	ErrUnlinked = status.Errorf(status.Unavailable, "the link was unlinked")
	// ErrHandlerClosed ends every link when the handler closes.
	ErrHandlerClosed = status.Errorf(status.Cancelled, "the node is closed")

	errGoodbye = errors.New("could not say goodbye")
	errClose   = errors.New("could not close the connection")
)

// CodeOf returns the code for an error from this package.
func CodeOf(err error) Code {
	switch {
	case err == nil:
		return OK
	case errors.Is(err, ErrBusy):
		return Busy
	case errors.Is(err, ErrUnlinked):
		return NotLinked
	case errors.Is(err, errGoodbye):
		return GoodbyeFailed
	case errors.Is(err, errClose):
		return UnlinkFailed
	case status.CodeOf(err) == status.DeadlineExceeded:
		return TimedOut
	default:
		return Failed
	}
}
