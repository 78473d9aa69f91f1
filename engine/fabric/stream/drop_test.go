package stream

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/memory"
)

// narrowPipe takes a random part of each write, after running a function.
type narrowPipe struct {
	scriptedPipe
	random *rand.Rand
	before func()
}

func (p *narrowPipe) Write(pieces [][]byte, gate *memory.Gate, wait bool) (int, error) {
	if !wait {
		return 0, nil
	}
	p.before()
	if !gate.Enter() {
		return 0, fabric.ErrFenced
	}
	defer gate.Leave()
	all := bytes.Join(pieces, nil)
	// Stopping just short of the end splits marks and trailers.
	n := []int{len(all), max(1, len(all)-p.random.IntN(6)), 1 + p.random.IntN(len(all))}[p.random.IntN(3)]
	return p.written.Write(all[:n])
}

func connOnTerms(pipe Pipe, checksums, parts bool) fabric.Conn {
	config := Config{Checksums: checksums}.withDefaults()
	peer := config.greeting()
	peer.parts = parts
	return NewConn(config.agree(peer, 0), []Pipe{pipe}, nil)
}

// sendAll returns the messages' fates. The pipe takes nothing until all are queued.
func sendAll(pipe *narrowPipe, sender fabric.Conn, messages []fabric.Message) []error {
	queued, done, before := make(chan struct{}), make(chan struct{}), pipe.before
	pipe.before = func() {
		<-queued
		before()
	}
	fates := make([]error, len(messages))
	for i, m := range messages {
		m.Done = func(err error) {
			fates[i] = err
			done <- struct{}{}
		}
		sender.Send(m)
	}
	close(queued)
	for range messages {
		<-done
	}
	return fates
}

func TestAMessageArrivesWholeOrAsItsFateSays(t *testing.T) {
	content := make([]byte, 3*partBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	sizes := []int{0, 1, 5000, partBytes - 1, partBytes, partBytes + 1, 2 * partBytes, 2*partBytes + 77}
	seen := map[error]int{}
	for seed := range uint64(16) {
		random := rand.New(rand.NewPCG(seed, 0))
		checksums, parts := seed%2 == 0, seed%8 < 6
		var messages []fabric.Message
		var endings []func()
		for i := range 5 {
			wanted, cancel := context.WithCancel(t.Context())
			buffer, scatter := content[i:][:sizes[random.IntN(len(sizes))]], content[9:][:sizes[random.IntN(len(sizes))]]
			gate, split := new(memory.Gate), random.IntN(len(scatter)+1)
			messages = append(messages, fabric.Message{
				Header: []byte{byte(i)}, Buffers: []memory.Buffer{memory.Wrap(buffer, nil)}, Wanted: wanted,
				Scatter: fabric.Scatter{Pieces: [][]byte{scatter[:split], scatter[split:]}, Gate: gate},
			})
			endings = append(endings, cancel, gate.Close)
		}
		pipe := &narrowPipe{random: random, before: func() {
			if random.IntN(6) == 0 {
				endings[random.IntN(len(endings))]()
			}
		}}
		fates := sendAll(pipe, connOnTerms(pipe, checksums, parts), messages)

		arrivals := map[byte]error{}
		end := connOnTerms(&scriptedPipe{input: pipe.written.Bytes()}, checksums, parts).Serve(func(in fabric.Incoming) error {
			i, scatter := in.Header()[0], make([]byte, in.ScatterLen())
			buffers, err := in.Read(fabric.Scatter{Pieces: [][]byte{scatter}})
			defer memory.ReleaseAll(buffers)
			if arrivals[i] = err; err == nil && (!bytes.HasPrefix(content[i:], buffers[0].Bytes()) || !bytes.HasPrefix(content[9:], scatter)) {
				return errors.New("wrong bytes")
			}
			return nil
		})
		require.ErrorContains(t, end, "hung up", "seed %d", seed)
		for i, outcome := range fates {
			seen[outcome]++
			err, arrived := arrivals[byte(i)]
			require.Equal(t, !errors.Is(outcome, fabric.ErrDropped), arrived, "seed %d, message %d", seed, i)
			require.Equal(t, map[error]error{fabric.ErrFenced: fabric.ErrWithdrawn}[outcome], err, "seed %d, message %d", seed, i)
		}
	}
	require.Len(t, seen, 3, "each outcome must occur: %v", seen)
}

func TestAMessageThatHasBegunIsCutShortIfThePeerKnowsOfParts(t *testing.T) {
	const size = 4 * partBytes
	for parts, want := range map[bool]int{true: partBytes, false: size} {
		wanted, cancel := context.WithCancel(t.Context())
		pipe := &narrowPipe{random: rand.New(rand.NewPCG(1, 0)), before: cancel}
		m := fabric.Message{Header: []byte("header"), Buffers: []memory.Buffer{memory.Wrap(make([]byte, size), nil)}, Wanted: wanted}
		sendAll(pipe, connOnTerms(pipe, false, parts), []fabric.Message{m})
		require.GreaterOrEqual(t, pipe.written.Len(), want)
		require.LessOrEqual(t, pipe.written.Len(), want+partBytes+100)
	}
}

func TestAFlippedBitInAMarkBreaksTheConnection(t *testing.T) {
	var sent scriptedPipe
	done := make(chan error)
	connOver(&sent, true).Send(fabric.Message{
		Scatter: fabric.Scatter{Pieces: [][]byte{make([]byte, partBytes+1)}}, Done: func(err error) { done <- err },
	})
	require.NoError(t, <-done)
	sent.written.Bytes()[prefixBytes+checksumBytes+partBytes] ^= 1
	require.ErrorContains(t, connOver(&scriptedPipe{input: sent.written.Bytes()}, true).Serve(func(fabric.Incoming) error { return nil }), "checksum")
}

func TestAGreetingWithoutTheLastFieldsMeansNoParts(t *testing.T) {
	const fixedBytes = 8 + 8 + 1 + 1 + 8 + 8 + 8 + 1 + 1 + 4 + 2 + nonceBytes
	record := Config{}.withDefaults().greeting().encode()
	for size, want := range map[int]bool{fixedBytes: false, len(record): true} {
		g, err := parseGreeting(record[:size])
		require.NoError(t, err)
		require.Equal(t, want, g.parts)
	}
}
