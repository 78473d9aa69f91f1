package pod

import (
	"podlink/engine/memory"
	"podlink/engine/status"
)

const (
	// MaxProgramBytes is the largest program that travels between hosts, and
	// also the limit for its metadata.
	MaxProgramBytes = 2<<30 - 1
	// shareableBytes is the size from which a program is worth the descriptor
	// that lets processes on this host map it.
	shareableBytes = 4 << 20
)

// Target picks one of a core's programs.
type Target int32

// The targets. 0 is invalid.
const (
	Main Target = iota + 1
	Sharding
	Unsharding
)

func (t Target) check() error {
	if t < Main || t > Unsharding {
		return status.Errorf(status.InvalidArgument, "the fetch target is %d, but must be MAIN (1), SHARDING (2) or UNSHARDING (3)", t)
	}
	return nil
}

// Program is a compiler's output, which is never written to again. Like a
// memory.Buffer it is a counted reference. The zero Program is a missing variant.
type Program struct {
	MayModifyVariables bool

	present   bool
	data      memory.Buffer // the code and then the metadata, so that they travel as one
	codeBytes int
}

// NewProgram copies code and the compiler's metadata about it.
func NewProgram(code, metadata []byte, mayModifyVariables bool) (Program, error) {
	data, err := allocProgram(len(code) + len(metadata))
	if err != nil {
		return Program{}, err
	}
	memory.Copy(data.Bytes(), code)
	memory.Copy(data.Bytes()[len(code):], metadata)
	return Program{MayModifyVariables: mayModifyVariables, present: true, data: data, codeBytes: len(code)}, nil
}

func allocProgram(size int) (memory.Buffer, error) {
	if size < shareableBytes {
		return memory.Alloc(size)
	}
	return memory.AllocShared(size)
}

// IsEmpty reports whether the variant is missing.
func (p Program) IsEmpty() bool { return !p.present }

// Code shares p's reference.
func (p Program) Code() memory.Buffer { return p.data.Slice(0, p.codeBytes) }

// Metadata shares p's reference.
func (p Program) Metadata() memory.Buffer { return p.data.Slice(p.codeBytes, p.data.Len()-p.codeBytes) }

// Retain adds a reference and returns p.
func (p Program) Retain() Program {
	p.data.Retain()
	return p
}

// Release drops a reference.
func (p Program) Release() { p.data.Release() }

// Core is what was compiled for one core. Only Main is needed.
type Core struct{ Main, Sharding, Unsharding Program }

func (c *Core) program(target Target) *Program {
	return [...]*Program{Main: &c.Main, Sharding: &c.Sharding, Unsharding: &c.Unsharding}[target]
}

func (c *Core) bytes() int64 {
	return int64(c.Main.data.Len() + c.Sharding.data.Len() + c.Unsharding.data.Len())
}

// removedCore is a Core that has left its cache. Core itself has no Release, because
// the users of a Ref only borrow it.
type removedCore Core

func (c removedCore) Release() {
	c.Main.Release()
	c.Sharding.Release()
	c.Unsharding.Release()
}
