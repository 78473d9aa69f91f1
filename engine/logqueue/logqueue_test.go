package logqueue

import (
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"

	"podlink/engine/status"
)

func drain(t *testing.T, q *Queue) (lines []string) {
	q.Close()
	for {
		record, err := q.Next(t.Context())
		if err != nil {
			assert.Equal(t, status.Cancelled, status.CodeOf(err))
			return lines
		}
		lines = append(lines, record.Level.String()+" "+record.Text)
	}
}

func TestTextFromPeersStaysOnItsLine(t *testing.T) {
	q := New(slog.LevelInfo, 4)
	log := q.Logger().With("node", 7).WithGroup("peer")
	log.Debug("below the level")
	log.Warn("link\nlost", "name", "a\nERROR forged\x1b[0m\x00\xff", "note", "b=c")
	want := `WARN link\nlost node=7 peer.name="a\nERROR forged\x1b[0m\x00\xff" peer.note="b=c"`
	assert.Equal(t, []string{want}, drain(t, q))
}

func TestAFullQueueDropsRecordsAndSaysSo(t *testing.T) {
	q := New(slog.LevelInfo, 2)
	for i := range 5 {
		q.Logger().Info("step", "n", i)
	}
	want := []string{"INFO step n=0", "INFO step n=1", "WARN the log was read too slowly dropped=3"}
	assert.Equal(t, want, drain(t, q))
}
