// Command hccl measures podlink's HCCL path on the stand-in library, beside a C loop
// that makes the same calls. It prints one JSON object a line, for suite_hccl.py.
//
// Each contender is two processes. The client pulls shuffled blocks from the server's
// pool into its own, and checks them afterwards. The contenders take turns.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// work is what one turn moves: pulls of messages, each scattered to pieces.
type work struct {
	Name         string
	Pulls        uint64
	MessageBytes uint64
	Pieces       uint64
	Messages     uint64
}

var cases = []work{
	{"4 KiB messages", 1, 4 << 10, 1, 4 << 10},
	{"32 KiB messages", 1, 32 << 10, 1, 2 << 10},
	{"64 pieces of 4 KiB", 1, 256 << 10, 64, 256},
	{"1 MiB messages", 1, 1 << 20, 1, 64},
	{"one 4 KiB pull at a time", 200, 4 << 10, 1, 1},
}

// row holds the figure of each turn, for each contender.
type row struct {
	Work    string               `json:"work"`
	Unit    string               `json:"unit"`
	Samples map[string][]float64 `json:"samples"`
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	loop := flag.String("loop", "out/hccl/loop", "the C program")
	turns := flag.Int("turns", 41, "turns for each case")
	flag.Parse()
	switch part := flag.Arg(0); part {
	case "server", "client":
		play(part)
	case "peers":
		playPeers(flag.Arg(1))
	case "idle":
		playIdle(flag.Arg(1))
	default:
		compare(*loop, *turns)
		report(measureIdle("datadist"))
		report(measureIdle("podlink"))
	}
}

func report(r row) { check(json.NewEncoder(os.Stdout).Encode(r)) }

func compare(loop string, turns int) {
	// Both use the same pools, because the speed of a copy depends on which pages it gets.
	pools := [2]*os.File{newPool(), newPool()}
	podlink, limit := start("podlink", must(os.Executable()), pools), start("loop", loop, pools)
	defer podlink.stop()
	defer limit.stop()
	for _, w := range cases {
		podlink.run(w)
		limit.run(w)
		gigabytes := float64(w.Pulls*w.Messages*w.MessageBytes) / 1e9
		var ours, theirs []float64
		for range turns {
			ours, theirs = append(ours, gigabytes/podlink.run(w)), append(theirs, gigabytes/limit.run(w))
		}
		report(row{w.Name, "GB/s", map[string][]float64{"podlink": ours, "C loop": theirs}})
	}
}

// player is one process of a contender. It answers each line with a line.
type player struct {
	command *exec.Cmd
	orders  io.WriteCloser
	answers *bufio.Scanner
}

func (p player) answer() string {
	if !p.answers.Scan() {
		log.Fatalf("%s has ended", p.command)
	}
	return p.answers.Text()
}

func startPlayer(network, program string, pool *os.File, arguments ...string) player {
	command := exec.CommandContext(context.Background(), program, arguments...)
	command.Env = append(os.Environ(), fmt.Sprintf("HCCD_STANDIN_NETWORK=bench-%d-%s", os.Getpid(), network))
	command.Stderr, command.ExtraFiles = os.Stderr, []*os.File{pool}
	// The C loop would spin for ever without its peer.
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	p := player{command, must(command.StdinPipe()), bufio.NewScanner(must(command.StdoutPipe()))}
	check(command.Start())
	return p
}

func (p player) stop() {
	check(p.orders.Close())
	check(p.command.Wait())
}

type contender struct{ server, client player }

func start(name, program string, pools [2]*os.File) contender {
	var c contender
	onCore(1, func() { c.server = startPlayer(name, program, pools[0], "server") })
	onCore(0, func() { c.client = startPlayer(name, program, pools[1], "client") })
	c.server.answer()
	c.client.answer()
	return c
}

// onCore confines the process that start makes to the n-th core, as if it had a host to
// itself. The kernel would often leave two that poll on one core, and the other idle.
func onCore(n int, start func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed, chosen unix.CPUSet
	check(unix.SchedGetaffinity(0, &allowed))
	for core, skip := 0, n%allowed.Count(); chosen.Count() == 0; core++ {
		if allowed.IsSet(core) {
			if skip--; skip < 0 {
				chosen.Set(core)
			}
		}
	}
	check(unix.SchedSetaffinity(0, &chosen))
	start()
	check(unix.SchedSetaffinity(0, &allowed))
}

// run returns the seconds that a turn took.
func (c contender) run(w work) float64 {
	must(fmt.Fprintln(c.server.orders, w.Pulls))
	must(fmt.Fprintln(c.client.orders, w.Pulls, w.MessageBytes, w.Pieces, w.Messages, rand.Uint64()))
	c.server.answer()
	return must(strconv.ParseFloat(c.client.answer(), 64))
}

func (c contender) stop() {
	c.client.stop()
	c.server.stop()
}
