package feed

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

func TestConsumersThatRestartAtOnceGetTheirIndicesBack(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w := newNodeWith(t, nodeOptions{peerTimeout: 4 * time.Second})
		f := w.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 2})
		first, second := newNode(t), newNode(t)
		stepTogether(first.read(consumer(0), w), second.read(consumer(1), w), 5)
		testkit.Eventually(t, func() bool { return f.Stats().Taken == 10 })
		first.crash()
		second.crash()

		a, b := stepTogether(newNode(t).read(consumer(0), w), newNode(t).read(consumer(1), w), 3)
		assert.Equal(t, [][]int{{10, 12, 14}, {11, 13, 15}}, [][]int{a, b})
	})
}

func TestANewSetDoesNotStartWithADeadConsumerOfTheLast(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w, doomed := newNodeWith(t, nodeOptions{peerTimeout: 4 * time.Second}), newNode(t)
		f := w.serve(counting{end: 4}, ServeOptions{Consumers: 2})
		doomed.read(consumer(0), w)
		testkit.Eventually(t, func() bool { return f.Stats().Readers == 1 })
		doomed.crash()
		assert.Equal(t, [][]int{{1, 3}, {0, 2}}, restOfAll(newNode(t).read(consumer(1), w), newNode(t).read(consumer(0), w)))
	})
}

func TestALiveConsumerKeepsItsIndex(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		w := newNode(t)
		w.serve(counting{end: 1 << 40}, ServeOptions{Consumers: 1})
		seated := newNode(t).read(consumer(0), w)
		testkit.Eventually(t, func() bool { return seated.Stats().Workers[0].State == "reading" })
		_, err := newNode(t).read(consumer(0), w).readUpTo(1)
		assert.ErrorContains(t, err, "consumer 0 is reading already")
		assert.Equal(t, testkit.Range(0, 100), seated.some(100))
	})
}
