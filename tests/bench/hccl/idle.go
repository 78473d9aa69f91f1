package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"podlink/engine/link"
	"podlink/hccl"
)

const (
	idleLinks = 100
	idleTime  = 5 * time.Second
)

// measureIdle runs a listening node with many quiet links. Its peers are in another process.
func measureIdle(protocol string) row {
	peers, node := startPlayer("idle", must(os.Executable()), nil, "peers", protocol), startPlayer("idle", must(os.Executable()), nil, "idle", protocol)
	peers.answer()
	var percent float64
	must(fmt.Sscan(node.answer(), &percent))
	node.stop()
	peers.stop()
	return row{fmt.Sprintf("%d idle links, %s protocol", idleLinks, protocol), "% of a core", map[string][]float64{"podlink": {percent}}}
}

func idleAddress(i int) string { return fmt.Sprintf("127.0.1.%d:7000", i) }

func listening(protocol, library string, i int) *link.Handler {
	config := hccl.Config{Library: library, Native: protocol == "podlink"}
	config.Identity.Life = rand.Uint64()
	h := link.NewHandler(link.Config{Fabric: hccl.New(config)})
	must(h.Listen(idleAddress(i)))
	return h
}

func playPeers(protocol string) {
	// A process has one IP, but each copy of the stand-in counts as a process.
	standin, dir := must(os.ReadFile(os.Getenv(hccl.LibraryVariable))), must(os.MkdirTemp("", "standin"))
	for i := 1; i <= idleLinks; i++ {
		library := filepath.Join(dir, fmt.Sprint(i, ".so"))
		check(os.WriteFile(library, standin, 0o700))
		listening(protocol, library, i)
	}
	check(os.RemoveAll(dir))
	fmt.Println("ready")
	_, _ = fmt.Scanln() // until the end of input
}

func playIdle(protocol string) {
	h := listening(protocol, "", 0)
	for i := 1; i <= idleLinks; i++ {
		must(h.Link(context.Background(), idleAddress(i)))
	}
	time.Sleep(time.Second)
	before := cpuTime()
	time.Sleep(idleTime)
	fmt.Println(100 * float64(cpuTime()-before) / float64(idleTime))
}

func cpuTime() time.Duration {
	var used unix.Timespec
	check(unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used))
	return time.Duration(used.Nano())
}
