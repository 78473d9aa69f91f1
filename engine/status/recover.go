package status

import "runtime/debug"

// Recover turns a panic into an INTERNAL error for fail. Defer it directly at
// the top of every goroutine: a panic that escapes ends the host process.
func Recover(fail func(error)) {
	if value := recover(); value != nil {
		fail(Errorf(Internal, "bug in podlink: %v\n%s", value, debug.Stack()))
	}
}
