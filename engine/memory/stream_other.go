//go:build !amd64

package memory

func streamAll(moves []Move) { CopyAll(moves) }
