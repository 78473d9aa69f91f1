// Package conformance replays traces recorded from the programs that podlink is
// compatible with. With PODLINK_VECTORS=DIR it replays the vector files that are
// present in DIR instead of those in testdata.
package conformance

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const vectorsVariable = "PODLINK_VECTORS"

var vectorFiles = []string{"task-runner.json", "response-cache.json", "link.json"}

// loadVectors decodes the named file into v. It skips the test if the user's
// directory has only other vector files, and fails it if that has none.
func loadVectors(t *testing.T, name string, v any) {
	t.Helper()
	require.Contains(t, vectorFiles, name)
	dir := os.Getenv(vectorsVariable)
	if dir == "" {
		dir = "testdata"
	} else {
		defeatTestCache(t)
		// go test runs here, but the user most likely typed the path at the top of the tree.
		if fromTop := filepath.Join("..", "..", dir); !filepath.IsAbs(dir) && exists(fromTop) {
			dir = fromTop
		}
		if !exists(filepath.Join(dir, name)) && holdsVectors(dir) {
			t.Skipf("%s has no %s", dir, name)
		}
	}
	data, err := os.ReadFile(filepath.Join(dir, name))
	require.NoError(t, err, "%s must name a directory with at least one of %v", vectorsVariable, vectorFiles)
	require.NoError(t, json.Unmarshal(data, v), "decode %s", name)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

func holdsVectors(dir string) bool {
	for _, name := range vectorFiles {
		if exists(filepath.Join(dir, name)) {
			return true
		}
	}
	return false
}

// defeatTestCache keeps go test from reusing a result. It watches only the files
// whose paths begin inside the module, so it would miss a change to the user's
// directory. This path begins inside and ends at something new in every run.
func defeatTestCache(t *testing.T) {
	t.Helper()
	here, err := os.Getwd()
	require.NoError(t, err)
	_, _ = os.Stat(here + strings.Repeat("/..", 64) + "/proc/self")
}
