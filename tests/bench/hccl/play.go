package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"podlink/engine/fabric"
	"podlink/engine/link"
	"podlink/engine/memory"
	"podlink/hccl"
)

const (
	poolBytes = 512 << 20
	poolFD    = 3
	address   = "127.0.0.1:7000"
)

var le = binary.LittleEndian

// pull is the request. On the wire it is padded to the 64 bytes that make it one.
type pull struct{ messageBytes, pieces, messages, seed uint64 }

func (p pull) encode() []byte {
	request := make([]byte, 64)
	for i, field := range []uint64{p.messageBytes, p.pieces, p.messages, p.seed} {
		le.PutUint64(request[8*i:], field)
	}
	return request
}

func decode(request []byte) pull {
	return pull{le.Uint64(request), le.Uint64(request[8:]), le.Uint64(request[16:]), le.Uint64(request[24:])}
}

// shuffled returns the offset of the i-th block in an order that seed picks.
func shuffled(i, seed, bytes uint64) uint64 {
	mask := poolBytes/bytes - 1
	i = (i + seed) * 0x9E3779B97F4A7C15 & mask
	return ((i ^ i>>5) * 0xBF58476D1CE4E5B9 & mask) * bytes
}

func (p pull) destination(pool []byte, message, piece uint64) []byte {
	bytes := p.messageBytes / p.pieces
	return pool[shuffled(message*p.pieces+piece, ^p.seed, bytes):][:bytes]
}

// newPool returns memory in which each word holds its own offset.
func newPool() *os.File {
	file := os.NewFile(uintptr(must(unix.MemfdCreate("pool", unix.MFD_CLOEXEC))), "pool")
	check(file.Truncate(poolBytes))
	pool := must(unix.Mmap(int(file.Fd()), 0, poolBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE))
	for offset := 0; offset < len(pool); offset += 8 {
		le.PutUint64(pool[offset:], uint64(offset))
	}
	return file
}

// play is podlink's side: a link over the fabric, as the DataDist service uses it.
func play(part string) {
	f := hccl.New(hccl.Config{})
	// Only the fabric's own memory is scattered into. No transfer has named it yet, and the
	// stand-in pins nothing, so the pool that both contenders use can take its place.
	pool := must(f.Allocate(poolBytes)).Bytes()
	must(unix.MmapPtr(poolFD, 0, unsafe.Pointer(&pool[0]), poolBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE|unix.MAP_FIXED))
	h := link.NewHandler(link.Config{Fabric: f})
	defer h.Close()
	if part == "server" {
		serve(h, pool)
	} else {
		ask(h, pool)
	}
}

func serve(h *link.Handler, pool []byte) {
	var (
		gate     memory.Gate
		pieces   [][]byte
		messages []fabric.Scatter
	)
	h.SetService(func(op *link.Operation, request []byte) error {
		p := decode(request)
		pieces, messages = pieces[:0], messages[:0]
		for i := range p.messages {
			pieces = append(pieces, pool[shuffled(i, p.seed, p.messageBytes):][:p.messageBytes])
			messages = append(messages, fabric.Scatter{Pieces: pieces[i : i+1], Gate: &gate})
		}
		return op.Exchange(context.Background(), messages, nil)
	})
	must(h.Listen(address))
	fmt.Println("ready")
	for pulls := 0; ; fmt.Println("done") {
		if _, err := fmt.Scan(&pulls); err != nil {
			return
		}
	}
}

func ask(h *link.Handler, pool []byte) {
	l := must(h.Link(context.Background(), address))
	fmt.Println("ready")
	for p, pulls := (pull{}), 0; ; {
		if _, err := fmt.Scan(&pulls, &p.messageBytes, &p.pieces, &p.messages, &p.seed); err != nil {
			return
		}
		// The C server spins before its first request, so ours is awake too.
		check(l.Check(context.Background()))
		start := time.Now()
		for range pulls {
			p.seed++
			fetch(l, pool, p)
		}
		took := time.Since(start)
		verify(pool, p)
		fmt.Println(took.Seconds())
	}
}

func fetch(l *link.Link, pool []byte, p pull) {
	op := must(l.Hold(context.Background()))
	defer op.Release()
	dst := fabric.Scatter{Pieces: make([][]byte, p.pieces), Gate: new(memory.Gate)}
	received := uint64(0)
	check(op.Exchange(context.Background(), []fabric.Scatter{{Pieces: [][]byte{p.encode()}}}, func(in fabric.Incoming) (bool, error) {
		for k := range dst.Pieces {
			dst.Pieces[k] = p.destination(pool, received, uint64(k))
		}
		_, err := in.Read(dst)
		received++
		return received < p.messages, err
	}))
}

func verify(pool []byte, p pull) {
	for i := range p.messages {
		want := shuffled(i, p.seed, p.messageBytes)
		for k := range p.pieces {
			for piece := p.destination(pool, i, k); len(piece) > 0; piece, want = piece[8:], want+8 {
				if le.Uint64(piece) != want {
					log.Fatalf("message %d of %+v has wrong bytes", i, p)
				}
			}
		}
	}
}
