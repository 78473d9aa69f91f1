// Package procfs reads the files in which the kernel tells a process its limits and its use of them.
package procfs

import (
	"bytes"
	"os"
	"strconv"
)

// Number returns the number that follows a label in a file of the kernel's, or with an empty
// label the number that begins the file.
func Number(path, label string) (n int, ok bool) {
	text, _ := os.ReadFile(path) // a missing file has no number
	_, rest, _ := bytes.Cut(text, []byte(label))
	for field := range bytes.FieldsSeq(rest) {
		n, err := strconv.Atoi(string(field))
		return n, err == nil
	}
	return 0, false
}
