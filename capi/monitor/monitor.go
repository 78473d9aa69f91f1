// Package monitor keeps the Go runtime's monitor thread from waking every 20 microseconds.
// Import it for its C function.
//
// The monitor starts at that pace whenever an idle runtime gets work, which for a library is all
// the time, and on a virtual machine that takes a tenth of a core from the copies. The runtime
// lets it sleep for 10 ms at other times, so nothing depends on the pace.
package monitor

// #cgo CFLAGS: -fvisibility=hidden
import "C"
