package memory

import (
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestACgroupSparesItsLimitLessWhatCannotBeReclaimed(t *testing.T) {
	for _, tt := range []struct {
		name  string
		files map[string]string
		want  int
	}{
		{"version 2", map[string]string{"max": "1000\n", "high": "max\n", "current": "300\n", "stat": "anon 9\ninactive_file 100\n"}, 800},
		{"version 2, throttled first", map[string]string{"max": "1000\n", "high": "500\n", "current": "300\n"}, 200},
		{"version 2, no limit", map[string]string{"max": "max\n", "current": "300\n"}, math.MaxInt},
		{"version 1", map[string]string{"usage_in_bytes": "300\n", "stat": "inactive_file 1\nhierarchical_memory_limit 1000\ntotal_inactive_file 100\n"}, 800},
	} {
		t.Run(tt.name, func(t *testing.T) {
			folder := t.TempDir()
			for name, text := range tt.files {
				require.NoError(t, os.WriteFile(filepath.Join(folder, "memory."+name), []byte(text), 0o600))
			}
			assert.Equal(t, tt.want, spareInCgroup(folder))
		})
	}
}
