package stream

import (
	"bytes"
	"errors"
	"io"

	"podlink/engine/status"
	"podlink/engine/wire"
)

// A handshake record is the magic, the version, a length, a status and a body.
// All but the body keep their form in every version, so a refusal can always be read.
const (
	// The empty line makes a text protocol on the other end answer at once.
	magic = "PODLINK\x00\r\n\r\n"
	// Version is that of the wire protocol.
	Version        = 1
	maxRecordBytes = 4096
)

// Refuse tells the dialer why a pipe is turned away, and closes it.
func Refuse(pipe Pipe, why error) {
	_ = writeRecord(pipe, why, nil)
	_ = pipe.Close()
}

func exchange(pipe Pipe, body []byte) ([]byte, error) {
	// A peer that refused us may have closed already. Its reason is worth more than the write's error.
	writeErr := writeRecord(pipe, nil, body)
	answer, err := readRecord(pipe)
	if err != nil {
		return nil, err
	}
	return answer, writeErr
}

func writeRecord(pipe Pipe, refusal error, body []byte) error {
	var content wire.Writer
	content.Status(refusal)
	content.Raw(body)
	w := wire.Writer(magic)
	w.U32(Version)
	w.Bytes(content)
	for len(w) > 0 {
		n, err := pipe.Write([][]byte{w}, nil, true)
		if err != nil {
			return interrupted(err)
		}
		w = w[n:]
	}
	return nil
}

// readRecord takes no byte beyond the record, since frames follow it.
func readRecord(pipe Pipe) ([]byte, error) {
	head := make([]byte, len(magic)+8)
	if err := readChecked(pipe, head, checkMagic); err != nil {
		return nil, err
	}
	r := wire.NewReader(head[len(magic):])
	version, size := r.U32(), r.U32()
	if size > maxRecordBytes {
		return nil, status.Errorf(status.InvalidArgument, "a handshake record has %d bytes, but the limit is %d", size, maxRecordBytes)
	}
	content := make([]byte, size)
	if err := readChecked(pipe, content, func([]byte) error { return nil }); err != nil {
		return nil, err
	}
	if version != Version {
		return nil, status.Errorf(status.FailedPrecondition,
			"the nodes speak versions %d and %d of podlink's protocol; install the same release on both", Version, version)
	}
	r = wire.NewReader(content)
	if refusal := r.Status(); refusal != nil && r.Err() == nil {
		return nil, status.Errorf(status.CodeOf(refusal), "the peer refused: %q", refusal.Error())
	}
	return r.Raw(r.Len()), r.Err()
}

func readChecked(pipe Pipe, dst []byte, check func(sofar []byte) error) error {
	for filled := 0; filled < len(dst); {
		n, err := pipe.Read([][]byte{dst[filled:]}, nil)
		if err != nil {
			return interrupted(err)
		}
		filled += n
		if err := check(dst[:filled]); err != nil {
			return err
		}
	}
	return nil
}

func checkMagic(sofar []byte) error {
	const tlsHandshake = "\x16\x03"
	switch {
	case bytes.HasPrefix([]byte(magic), sofar[:min(len(sofar), len(magic))]):
		return nil
	case bytes.HasPrefix(sofar, []byte(tlsHandshake)):
		return status.Errorf(status.Unauthenticated, "the dialing node uses TLS, but the listening node does not")
	default:
		return status.Errorf(status.FailedPrecondition, "the other end does not speak podlink's protocol: it sent %q", sofar)
	}
}

// interrupted describes a pipe's failure, and keeps a code that the pipe chose.
func interrupted(err error) error {
	switch {
	case errors.Is(err, io.EOF):
		return status.Errorf(status.Unavailable, "the other end hung up during the handshake")
	case status.CodeOf(err) != status.Unknown:
		return err
	default:
		return status.Errorf(status.Unavailable, "the handshake broke off: %w", err)
	}
}
