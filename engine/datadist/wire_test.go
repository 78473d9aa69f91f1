package datadist

import (
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/link"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

// A pull recorded from LLM-DataDist: blocks 1, 2 and 5 into 0, 3 and 4, of 2 tensors
// with blocks of 4 bytes.
var (
	recordedRequest = fromHex(`
		ffffffffffffffff 0000000000000000 ffffffffffffffff ffffffffffffffff 0000000000000000
		01000000 02000000 00000000 0000000000000000 00000000
		0100000000000000 0800000000000000 0500000000000000 0400000000000000`)
	recordedAnswer = fromHex(`ffffffffffffffff 0000000000000000 00000000 04000000`)
	recordedCache  = allocation{id: 1, tensors: 2, shape: []int64{6, 4}, blocks: true, ids: list(none)}
	recordedPull   = pulling{sourceBlocks: list(1, 2, 5), blocks: list(0, 3, 4)}

	agreed = pack(int32(0))
)

func fromHex(text string) []byte {
	data, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	if err != nil {
		panic(err)
	}
	return data
}

func texts(parts ...string) (messages [][]byte) {
	for _, part := range parts {
		messages = append(messages, []byte(part))
	}
	return messages
}

func (n node) dotted(a allocation) testCache {
	c := n.make(a)
	for _, data := range c.tensors {
		copy(data, strings.Repeat(".", len(data)))
	}
	return c
}

func (n node) awaitBroken() {
	n.t.Helper()
	testkit.Eventually(n.t, func() bool { return n.hub.Links().Links()[0].Stats().State == link.StateBroken }, "the link breaks")
}

func TestRecordedPullAsDecoder(t *testing.T) {
	prompt, decoder, _ := originalPrompt(t)
	c := decoder.dotted(recordedCache)
	pulled := testkit.Start(func() error { return decoder.pull(recordedPull) })
	assert.Equal(t, recordedRequest, prompt.receive())
	prompt.send(recordedAnswer)
	prompt.send(texts("11112222", "5555", "aaaabbbb", "eeee")...)
	require.NoError(t, <-pulled)
	assert.Equal(t, texts("1111........22225555....", "aaaa........bbbbeeee...."), c.tensors)

	checked := testkit.Start(func() error { return codeError(decoder.hub.Links().HandleCheck(pack(promptID, ample))) })
	assert.Equal(t, []byte{0xff}, prompt.receive())
	require.NoError(t, <-checked)
	unlinked := testkit.Start(func() error { return codeError(decoder.linkRequest(unlinkOperator, hcclPort)) })
	assert.Empty(t, prompt.receive())
	require.NoError(t, <-unlinked)
}

func codeError(code link.Code) error {
	if code == link.OK {
		return nil
	}
	return fail(code, "%v", code)
}

func TestRecordedPullAsPrompt(t *testing.T) {
	decoder, prompt, _ := originalDecoder(t)
	c := prompt.make(recordedCache)
	decoder.send(recordedRequest)
	assert.Equal(t, recordedAnswer, decoder.receive())
	for _, data := range c.tensors {
		assert.Equal(t, data[4:12], decoder.receive())
		assert.Equal(t, data[20:24], decoder.receive())
	}
}

func TestDecoderThatPostsEverythingBeforeItTests(t *testing.T) {
	for _, tt := range []struct{ blocks, refusals int }{{100, 0}, {600, 2}} {
		for _, direction := range []string{"pull", "push"} {
			t.Run(fmt.Sprint(direction, " of ", 2*tt.blocks, " messages"), func(t *testing.T) {
				const blockBytes = 256
				decoder, prompt, _ := originalDecoder(t)
				c := prompt.make(allocation{id: 1, tensors: 2, shape: []int64{2 * int64(tt.blocks), blockBytes}})
				blocks := steps(0, 2, tt.blocks)
				ended := func() error { prompt.awaitServed(1); return nil }
				if direction == "pull" {
					var asked []uint64
					for _, block := range blocks {
						asked = append(asked, block, blockBytes)
					}
					decoder.send(pullOnWire(1, 0, none, 1, asked))
					require.Equal(t, answerOnWire(none, 0, 2*count(blocks)), decoder.receive())
				} else {
					pushed := testkit.Start(func() error { return prompt.push(pushing{sourceBlocks: blocks, blocks: blocks}) })
					ended = func() error { return <-pushed }
					decoder.receive()
					decoder.send(agreed)
				}
				for i, got := range decoder.receiveAll(2 * tt.blocks) {
					require.Equal(t, c.tensors[i/tt.blocks][blocks[i%tt.blocks]*blockBytes:][:blockBytes], got, "message %d", i)
				}
				require.NoError(t, ended())
				assert.EqualValues(t, 2*tt.blocks*blockBytes, prompt.Stats().BytesSent)
				assert.Equal(t, tt.refusals, decoder.refusals)
				assert.Zero(t, prompt.hub.Links().Links()[0].Stats().Traffic["sends_again"])
			})
		}
	}
}

func TestEveryFieldOfAPullReachesTheWire(t *testing.T) {
	prompt, decoder, _ := originalPrompt(t)
	c := decoder.dotted(allocation{id: 1, tensors: 3, shape: []int64{2, 4}})
	pulled := testkit.Start(func() error {
		return decoder.pull(pulling{
			source: new(int64(11)), sourceRow: 12, request: new(uint64(13)), prefix: new(uint64(14)), model: 15,
			withOffset: 1, sourceOffset: 16, row: 1, offset: 1, tensors: list(2, 0), sourceTensors: list(17, 18),
		})
	})
	assert.Equal(t, pack(list(11, 12, 13, 14, 15), []uint32{0, 1, 2}, uint64(16), uint32(1), list(none, 3, 17, 0, 18, 0)), prompt.receive())
	prompt.send(pack(list(13, 15), int32(0), uint32(2)), []byte("abc"), []byte("def"))
	require.NoError(t, <-pulled)
	assert.Equal(t, texts(".....def", "........", ".....abc"), c.tensors)
}

func TestDecoderDropsWhatItDidNotAskFor(t *testing.T) {
	prompt, decoder, _ := originalPrompt(t)
	c := decoder.dotted(recordedCache)
	data := texts("11112222", "5555", "aaaabbbb", "eeee")
	for _, tt := range []struct {
		name   string
		answer []byte
		data   [][]byte
		want   link.Code
	}{
		{"a status is passed on", answerOnWire(none, 1234, 0), nil, 1234},
		{"another request id", answerOnWire(5, 0, 4), data, 5},
		{"another model", withField(recordedAnswer, 8, 1), data, 5},
		{"a total of 0", answerOnWire(none, 0, 0), nil, 5},
		{"too few tensors", answerOnWire(none, 0, 2), data[:2], 5},
		{"a short message", recordedAnswer, append(texts("1111"), data[1:]...), 1000},
		{"a message as long as a push request", recordedAnswer, append(texts(strings.Repeat("x", 96)), data[1:]...), 1000},
	} {
		pulled := testkit.Start(func() error { return decoder.pull(recordedPull) })
		require.Equal(t, recordedRequest, prompt.receive(), tt.name)
		prompt.send(tt.answer)
		prompt.send(tt.data...)
		assert.Equal(t, tt.want, CodeOf(<-pulled), tt.name)
		assert.Equal(t, texts(strings.Repeat(".", 24), strings.Repeat(".", 24)), c.tensors, tt.name)
	}

	pulled := testkit.Start(func() error { return decoder.pull(recordedPull) })
	prompt.receive()
	prompt.send(pushOnWire(4, 1, 1, 0, 4))
	err := <-pulled
	requireCode(t, 1000, err)
	assert.ErrorContains(t, err, "must not cross")
	decoder.awaitBroken()
}

func TestLateDataLandsNowhere(t *testing.T) {
	prompt, decoder, _ := originalPrompt(t)
	c := decoder.dotted(recordedCache)
	hasty := recordedPull
	hasty.timeout = 20_000
	requireCode(t, 1, decoder.pull(hasty))
	requireCode(t, 1, decoder.pull(hasty)) // waits for the first one's answer, and sends nothing

	ctx, cancel := context.WithCancel(t.Context())
	cancelled := testkit.Start(func() error { return decoder.Pull(ctx, recordedPull.pack()) })
	require.Equal(t, recordedRequest, prompt.receive())
	prompt.send(recordedAnswer)
	prompt.send(texts("latelate", "late", "latelate", "late")...)

	require.Equal(t, recordedRequest, prompt.receive())
	prompt.send(recordedAnswer)
	prompt.send(texts("11112222", "5555")...)
	testkit.Eventually(t, func() bool { return decoder.hub.Links().Links()[0].Stats().Traffic["receives_completed"] == 8 }, "the receives end")
	cancel()
	assert.Equal(t, status.Cancelled, status.CodeOf(<-cancelled))
	second := c.snapshot()[1]

	pulled := testkit.Start(func() error { return decoder.pull(pulling{sourceBlocks: list(0), blocks: list(5)}) })
	prompt.send(texts("latelate", "late")...)
	prompt.receive()
	prompt.send(answerOnWire(none, 0, 2), []byte("good"), []byte("good"))
	require.NoError(t, <-pulled)
	assert.Equal(t, string(second[:20])+"good", string(c.tensors[1]))
	assert.NotContains(t, string(slices.Concat(c.tensors...)), "late")
}

func TestHCCLFailures(t *testing.T) {
	t.Run("pull", func(t *testing.T) {
		_, decoder, device := originalPrompt(t)
		decoder.make(recordedCache)
		device.Script("isend * 0 4")
		requireCode(t, 1000, decoder.pull(recordedPull))
	})
	t.Run("push request", func(t *testing.T) {
		_, prompt, device := originalDecoder(t)
		prompt.make(recordedCache)
		device.Script("isend * 0 4")
		requireCode(t, 1000, prompt.push(pushing{}))
	})
	t.Run("push data", func(t *testing.T) {
		decoder, prompt, device := originalDecoder(t)
		prompt.make(recordedCache)
		device.Script("isend * 0 0 4")
		pushed := testkit.Start(func() error { return prompt.push(pushing{}) })
		decoder.receive()
		decoder.send(agreed)
		requireCode(t, 1001, <-pushed)
	})
}

func TestPromptChecksEveryMessage(t *testing.T) {
	decoder, prompt, _ := originalDecoder(t)
	c := prompt.make(allocation{id: 1, tensors: 2, shape: []int64{6, 4}, ids: list(7)})
	for name, request := range map[string][]byte{
		"a block in a contiguous pull":  pullOnWire(-1, 0, 7, 0, list(none, 2, 0, 2)),
		"a later message past the row":  pullOnWire(1, 5, 7, 0, list(none, 4, none, 1)),
		"sizes that wrap":               pullOnWire(1, 0, 7, 0, list(none, 4, none, none-3)),
		"more blocks than the tensor":   pullOnWire(1, 0, 7, 1, list(0, 28)),
		"no block in a paged pull":      pullOnWire(1, 0, 7, 1, list(none, 4)),
		"a first block that wraps to 0": pullOnWire(1, 0, 7, 1, list(1<<62, 4)),
	} {
		decoder.send(request)
		assert.Equal(t, answerOnWire(7, 5, 0), decoder.receive(), name)
	}

	// The unused half of a tensor's entry may hold anything, and bytes may follow.
	decoder.send(pack(withField(pullOnWire(-1, 0, 7, 0, list(none, 1, none, 3), 1), 104, none), uint8(9)))
	assert.Equal(t, answerOnWire(7, 0, 2), decoder.receive())
	assert.Equal(t, [][]byte{c.tensors[1][:1], c.tensors[1][1:4]}, [][]byte{decoder.receive(), decoder.receive()})
}

func TestMalformedPullsBreakTheLink(t *testing.T) {
	for name, request := range map[string][]byte{
		"no messages": pullOnWire(1, 0, 7, 0, nil),
		"short lists": pullOnWire(1, 0, 7, 0, list(none, 4), 0)[:95],
	} {
		t.Run(name, func(t *testing.T) {
			decoder, prompt, device := originalDecoder(t)
			prompt.make(recordedCache)
			device.Script()
			decoder.send(request)
			prompt.awaitBroken()
			assert.Empty(t, device.Events()["sent"])
		})
	}
}

func TestATransferKeepsItsCache(t *testing.T) {
	decoder, prompt, _ := originalDecoder(t)
	row := []int64{1, 1 << 16}
	prompt.make(allocation{id: 1, tensors: 2, shape: row, ids: list(7)})
	decoder.send(pullOnWire(-1, 0, 7, 0, list(none, 1<<16)))
	require.Equal(t, answerOnWire(7, 0, 2), decoder.receive())
	decoder.receive()

	require.NoError(t, prompt.Deallocate(pack(int64(1))))
	require.NoError(t, prompt.RemoveIndex(pack(uint64(7), none, uint64(0))))
	prompt.make(allocation{id: 2, tensors: 2, shape: row, ids: list(7)})
	assert.True(t, prompt.has(1))
	decoder.receive()
	prompt.awaitServed(1)
	assert.False(t, prompt.has(1))
	assert.Equal(t, 1, prompt.Stats().Keys, "the pull does not consume the later key of that name")
}

func TestServingHasADeadline(t *testing.T) {
	t.Run("a decoder that does not receive", func(t *testing.T) {
		decoder, prompt, _ := originalDecoder(t)
		prompt.serveTimeout = 10 * time.Millisecond
		prompt.make(allocation{id: 1, tensors: 2, shape: []int64{1, 1 << 16}, ids: list(7)})
		decoder.post(pullOnWire(-1, 0, 7, 0, list(none, 1<<16)))
		prompt.awaitServed(1)
		prompt.awaitBroken()
		assert.Equal(t, 1, prompt.Stats().Keys, "a failed pull keeps the key")
	})
	t.Run("a prompt node that does not send", func(t *testing.T) {
		prompt, decoder, _ := originalPrompt(t)
		decoder.serveTimeout = 10 * time.Millisecond
		decoder.make(recordedCache)
		prompt.post(pushOnWire(4, 1, 1, 0, 4))
		decoder.awaitServed(1)
		decoder.awaitBroken()
		require.NoError(t, decoder.Deallocate(pack(int64(1))))
		assert.False(t, decoder.has(1))
	})
}

func TestCloseEndsTransfers(t *testing.T) {
	prompt, decoder, _ := originalPrompt(t)
	decoder.make(recordedCache)
	pulled := testkit.Start(func() error { return decoder.pull(recordedPull) })
	prompt.receive()
	decoder.Close()
	assert.ErrorIs(t, <-pulled, link.ErrHandlerClosed)
	assert.Zero(t, decoder.Stats().Caches)
}

func TestPushOnTheWire(t *testing.T) {
	decoder, prompt, _ := originalDecoder(t)
	c := prompt.make(allocation{id: 1, tensors: 4, shape: []int64{6, 4}})

	pushed := testkit.Start(func() error {
		return prompt.push(pushing{sourceLayer: 1, destination: new(int64(11)), row: 12, layer: 13, sourceBlocks: list(1, 2, 5), blocks: list(9, 3, 4)})
	})
	assert.Equal(t, pack(list(0, 0, 40, 2, 3, 11, 12, 13, 2), list(2, 36, 4), list(2, 12, 4), list(1, 16, 4)), decoder.receive())
	decoder.send(agreed)
	for _, data := range c.tensors[2:] {
		assert.Equal(t, [][]byte{data[4:12], data[20:]}, [][]byte{decoder.receive(), decoder.receive()})
	}
	require.NoError(t, <-pushed)

	pushed = testkit.Start(func() error {
		return prompt.push(pushing{destination: byAddress, addresses: [2]uint64{0x1000, 0x2000}, length: 3})
	})
	assert.Equal(t, pack(list(0x1000, 0x2000, 3, 1, 1, none, 0, 0, 2), list(1, 0, 3)), decoder.receive())
	decoder.send(pack(int32(1234)))
	requireCode(t, 1234, <-pushed)

	// This decoder may still agree, so the link cannot be used again.
	requireCode(t, 1, prompt.push(pushing{timeout: 20_000}))
	prompt.awaitBroken()
	requireCode(t, 1000, prompt.push(pushing{}))
}

func TestDecoderChecksEveryPiece(t *testing.T) {
	prompt, decoder, _ := originalPrompt(t)
	c := decoder.dotted(recordedCache)
	sound := pushOnWire(4, 1, 1, 0, 4)
	const id, row, perLayer = 40, 48, 64
	for _, tt := range []struct {
		name    string
		request []byte
		want    int32
	}{
		{"an unknown id", withField(sound, id, 9), 2},
		{"an unknown row", withField(sound, row, 6), 2},
		{"an extent past the tensor", pushOnWire(25, 1, 1, 0, 4), 5},
		{"a piece past an extent that fits", pushOnWire(4, 1, 1, 21, 4), 5},
		{"a piece that wraps", pushOnWire(4, 1, 1, none, 4), 5},
		{"a piece above the size of a message", pushOnWire(4, 1, 1, 0, 1<<31), 5},
		{"a piece count of 0", pushOnWire(4, 1, 0, 0, 4), 5},
		{"a piece count past the list", pushOnWire(4, 1, 2, 0, 4), 5},
		{"65 pieces", pushOnWire(4, 1, slices.Repeat(list(65, 0, 1), 65)...), 5},
		{"piece counts that disagree", pushOnWire(4, 1, 2, 0, 1, 1, 1, 1), 5},
		{"a wrong number of messages", pushOnWire(4, 2, 1, 0, 4), 5},
		{"no pieces", pushOnWire(4, 0), 5},
		{"no tensors in a layer", withField(sound, perLayer, 0), 5},
		{"one tensor by address", pack([2]uint64(c.addresses), withField(withField(sound, id, none), perLayer, 1)[16:]), 5},
	} {
		prompt.send(tt.request)
		assert.Equal(t, pack(tt.want), prompt.receive(), tt.name)
	}

	prompt.send(pack(sound, uint8(0)))                        // left-over pull data gets no answer
	prompt.send(pushOnWire(8, 2, 2, 20, 4, 2, 0, 4, 1, 8, 4)) // the extent is too small, as LLM-DataDist sends it
	require.Equal(t, agreed, prompt.receive())
	prompt.send(texts("55550000", "2222", "ffffaaaa", "cccc")...)
	decoder.awaitServed(15)
	assert.Equal(t, texts("0000....2222........5555", "aaaa....cccc........ffff"), c.tensors)

	prompt.send(sound)
	require.Equal(t, agreed, prompt.receive())
	prompt.post([]byte("12345"))
	decoder.awaitBroken()
	assert.Equal(t, "0000.", string(c.tensors[0][:5]))
}

func TestScatteredBlocksReachTheWireUnderTheirOwnNumbers(t *testing.T) {
	prompt, decoder, _ := originalPrompt(t)
	c := decoder.dotted(allocation{id: 1, tensors: 1, shape: []int64{140, 4096}})
	pulled := testkit.Start(func() error { return decoder.pull(pulling{sourceBlocks: steps(100, 1, 70), blocks: steps(0, 2, 70)}) })
	require.Equal(t, pullOnWire(-1, 0, none, 1, list(100, 64*4096, 164, 6*4096)), prompt.receive())
	data := testkit.Scramble(make([]byte, 70*4096))
	prompt.send(answerOnWire(none, 0, 2), data[:64*4096], data[64*4096:])
	require.NoError(t, <-pulled)
	for i := range 70 {
		require.Equal(t, data[i*4096:][:4096], c.tensors[0][2*i*4096:][:4096], "block %d", i)
	}
}
