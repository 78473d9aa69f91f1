//go:build !race

package hccl

const raceDetector = false
