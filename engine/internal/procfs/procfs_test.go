package procfs

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNumbersAreReadFromTheKernelsFiles(t *testing.T) {
	for _, tt := range []struct {
		text, label string
		want        int
		ok          bool
	}{
		{"MemFree: 1 kB\nMemAvailable:   23 kB\n", "MemAvailable:", 23, true},
		{"MemFree: 1 kB\n", "MemAvailable:", 0, false},
		{"4096\n", "", 4096, true},
		{"max\n", "", 0, false},
	} {
		path := filepath.Join(t.TempDir(), "file")
		require.NoError(t, os.WriteFile(path, []byte(tt.text), 0o600))
		n, ok := Number(path, tt.label)
		assert.Equal(t, []any{tt.want, tt.ok}, []any{n, ok}, tt.text)
	}
}
