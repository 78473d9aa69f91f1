package main

/*
#include "bridge.h"
#include "podlink/log.h"

static inline void callLog(PodlinkLogFn callback, PodlinkLogLevel level, const char *text, uintptr_t user_data) {
	CALL_HOST(callback(level, text, (void *)user_data));
}
*/
import "C"

import (
	"context"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/cores"
	"podlink/engine/logqueue"
	"podlink/engine/status"
)

// hostLog is a queue and, if the host gave a callback, the goroutine that empties it.
type hostLog struct {
	queue      *logqueue.Queue
	callback   C.PodlinkLogFn
	delivering sync.WaitGroup
	thread     atomic.Int64 // the id of the thread that runs the callback
	abandoned  bool         // set if the callback releases its own log, and so cannot be waited for
}

var logs = newHandles("log", (*hostLog).close)

// The levels of slog are 4 apart, and the header's are 10 apart.
func importLevel(level C.PodlinkLogLevel) slog.Level {
	return (slog.Level(level) - C.PODLINK_LOG_INFO) * 4 / 10
}

func exportLevel(level slog.Level) C.PodlinkLogLevel {
	return C.PodlinkLogLevel(level*10/4 + C.PODLINK_LOG_INFO)
}

func (l *hostLog) deliver(userData C.uintptr_t) {
	defer status.Recover(func(error) {}) // the log is where it would be reported
	defer cores.ReturnThread()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	l.thread.Store(int64(unix.Gettid()))
	defer l.thread.Store(0)
	for !l.abandoned {
		record, err := l.queue.Next(context.Background())
		if err != nil {
			return
		}
		line := append([]byte(record.Text), 0)
		C.callLog(l.callback, exportLevel(record.Level), (*C.char)(unsafe.Pointer(&line[0])), userData)
	}
}

func (l *hostLog) close() {
	l.queue.Close()
	if l.thread.Load() == int64(unix.Gettid()) {
		l.abandoned = true
	} else {
		l.delivering.Wait()
	}
}

//export goPodlinkLogCreate
func goPodlinkLogCreate(least C.PodlinkLogLevel, callback C.PodlinkLogFn, userData C.uintptr_t, out *C.PodlinkLog, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "log")
		l := &hostLog{queue: logqueue.New(importLevel(least), C.PODLINK_LOG_QUEUE_RECORDS), callback: callback}
		if callback != nil {
			check(cores.BorrowThread(context.Background()))
			l.delivering.Go(func() { l.deliver(userData) })
		}
		*out = logs.add(l)
		return nil
	})
}

//export goPodlinkLogFetch
func goPodlinkLogFetch(log C.PodlinkLog, timeout C.int64_t, cancel C.PodlinkCancellation, level *C.PodlinkLogLevel, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "text")
		output(level, "level")
		l := logs.get(log)
		if l.callback != nil {
			refuse("the log has a callback, which takes its records")
		}
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		record, err := l.queue.Next(ctx)
		if err == nil {
			*level, *out = exportLevel(record.Level), exportText(record.Text)
		}
		return err
	})
}
