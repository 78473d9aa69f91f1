//go:build race

package hccl

const raceDetector = true
