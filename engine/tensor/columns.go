package tensor

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"
	"unicode/utf8"

	"podlink/engine/memory"
)

// The Python binding sends a long list of plain values as a few tensors, its columns;
// docs/batches.md has the format. Other readers know a list only as a tensor for each value.

const (
	columnsNode = `"columns (update podlink to read them)"`
	// maxExpansionDepth also counts the nodes that are not containers.
	maxExpansionDepth = 4 * MaxDepth
)

// HasColumns reports whether ExpandColumns may change b.
func (b Batch) HasColumns() bool { return strings.Contains(b.Structure, columnsNode) }

// ExpandColumns returns b with a tensor for each value of its columns, and with
// references of its own. A batch that has too many values for that, or that is not
// as Python makes it, is returned as it is.
func (b Batch) ExpandColumns() (Batch, error) {
	if !b.HasColumns() || !isJSON(b.Structure) {
		return b.Retain(), nil
	}
	e := expansion{unread: b.Tensors}
	defer func() { memory.ReleaseAll(e.widened) }()
	e.node(b.Structure, 0)
	switch {
	case e.err != nil:
		return Batch{}, e.err
	case e.failed || len(e.unread) > 0:
		return b.Retain(), nil
	}
	return Batch{Tensors: e.tensors, Structure: e.structure.String()}.Retain(), nil
}

type expansion struct {
	unread    []Tensor
	tensors   []Tensor
	structure strings.Builder
	widened   []memory.Buffer
	failed    bool
	err       error
}

// column writes its next value each time that it is called.
type column func()

func (e *expansion) require(condition bool) bool {
	e.failed = e.failed || !condition
	return !e.failed
}

func (e *expansion) write(text string) {
	if e.require(e.structure.Len()+len(text) <= MaxStructureBytes) {
		e.structure.WriteString(text)
	}
}

func (e *expansion) leaf(tag string, t Tensor) {
	if e.write(tag); e.require(len(e.tensors) < MaxBatchTensors) {
		e.tensors = append(e.tensors, t)
	}
}

func (e *expansion) next() (t Tensor) {
	if e.require(len(e.unread) > 0) {
		t, e.unread = e.unread[0], e.unread[1:]
	}
	return t
}

// parts splits a JSON array, and leaves its keys as they were spelled.
func (e *expansion) parts(raw string, least int) []string {
	parts, isArray := items(raw)
	if !e.require(isArray && len(parts) >= least) {
		return make([]string, least)
	}
	return parts
}

func joined(parts []string) string { return strings.Join(parts, ",") }

// container writes a node of n children.
func (e *expansion) container(head string, n int, child func(i int)) {
	e.write("[" + head)
	for i := 0; i < n && !e.failed; i++ {
		e.write(",")
		child(i)
	}
	e.write("]")
}

// headParts says how many items of a container's node come before its children.
var headParts = map[string]int{`"list"`: 1, `"tuple"`: 1, `"dict"`: 2, `"namedtuple"`: 3}

func (e *expansion) node(raw string, depth int) {
	if raw == "null" {
		e.write("null")
		return
	}
	if !strings.HasPrefix(raw, "[") {
		e.leaf(raw, e.next())
		return
	}
	parts := e.parts(raw, 1)
	switch head := headParts[parts[0]]; {
	case !e.require(depth < maxExpansionDepth && len(parts) >= head):
	case parts[0] == columnsNode:
		e.column(parts[len(parts)-1], depth+1)()
	case head == 0:
		e.leaf(raw, e.next())
	default:
		e.container(joined(parts[:head]), len(parts)-head, func(i int) { e.node(parts[head+i], depth+1) })
	}
}

func (e *expansion) column(raw string, depth int) column {
	switch raw {
	case "null":
		e.next()
		return func() { e.write("null") }
	case `"number"`:
		return e.items(raw, e.widen(e.next()))
	case `"scalar"`:
		return e.items(raw, e.next())
	case `"str"`:
		return e.strings(e.next().Data)
	case `"bytes"`, `"bigint"`:
		length, data := e.lengths(), e.next().Data
		return func() { e.bytes(raw, e.take(&data, length())) }
	}
	parts := e.parts(raw, 2)
	if e.require(depth < maxExpansionDepth) {
		switch tag := parts[0]; tag {
		case `"list"`, `"tuple"`:
			length, item := e.lengths(), e.column(parts[1], depth+1)
			return func() { e.container(tag, length(), func(int) { item() }) }
		case `"dict"`:
			keys, length := e.parts(parts[1], 0), e.lengths()
			return e.dicts(keys, length, e.column(parts[len(parts)-1], depth+1))
		case `"records"`:
			head, fields := joined(e.parts(parts[1], 1)), e.columns(parts[2:], depth+1)
			return func() { e.container(head, len(fields), func(i int) { fields[i]() }) }
		case `"mixed"`:
			which := e.next().Data
			return e.mixed(which, e.columns(parts[1:], depth+1))
		}
	}
	e.failed = true
	return func() {}
}

func (e *expansion) columns(parts []string, depth int) []column {
	columns := make([]column, len(parts))
	for i, part := range parts {
		columns[i] = e.column(part, depth)
	}
	return columns
}

// take cuts n bytes off the front of data.
func (e *expansion) take(data *memory.Buffer, n int) (front memory.Buffer) {
	if e.require(n >= 0 && n <= data.Len()) {
		front, *data = data.Slice(0, n), data.Slice(n, data.Len()-n)
	}
	return front
}

func (e *expansion) lengths() func() int {
	data := e.next().Data
	return func() int {
		if word := e.take(&data, 8); !e.failed {
			n := binary.LittleEndian.Uint64(word.Bytes())
			if e.require(n <= memory.MaxBytes) {
				return int(n)
			}
		}
		return 0
	}
}

func (e *expansion) items(tag string, t Tensor) column {
	e.require(t.DType != String)
	return func() { e.leaf(tag, Tensor{DType: t.DType, Data: e.take(&t.Data, t.DType.ItemBytes())}) }
}

var narrowIntegers = []DType{Uint8, {Uint, 16}, {Int, 32}}

// widen gives integers the type that they have when they travel alone.
func (e *expansion) widen(t Tensor) Tensor {
	if !slices.Contains(narrowIntegers, t.DType) {
		return t
	}
	size := t.DType.ItemBytes()
	n := t.Data.Len() / size
	if !e.require(n <= MaxBatchTensors) {
		return t
	}
	wide, err := Alloc(Int64, []int64{int64(n)})
	if err != nil {
		e.failed, e.err = true, err
		return t
	}
	e.widened = append(e.widened, wide.Data)
	for i := range n {
		var word [4]byte
		copy(word[:size], t.Data.Bytes()[i*size:])
		binary.LittleEndian.PutUint64(wide.Data.Bytes()[8*i:], uint64(int32(binary.LittleEndian.Uint32(word[:]))))
	}
	return wide
}

func (e *expansion) bytes(tag string, data memory.Buffer) {
	e.leaf(tag, Tensor{DType: Uint8, Shape: []int64{int64(data.Len())}, Data: data})
}

func (e *expansion) strings(text memory.Buffer) column {
	_, size := utf8.DecodeLastRune(text.Bytes())
	end := text.Bytes()[text.Len()-size:]
	return func() {
		e.bytes(`"str"`, e.take(&text, bytes.Index(text.Bytes(), end)))
		e.take(&text, len(end))
	}
}

func (e *expansion) dicts(keys []string, length func() int, value column) column {
	return func() {
		if n := length(); e.require(n <= len(keys)) {
			head := `"dict",[` + joined(keys[:n]) + "]"
			keys = keys[n:]
			e.container(head, n, func(int) { value() })
		}
	}
}

func (e *expansion) mixed(which memory.Buffer, columns []column) column {
	return func() {
		if at := e.take(&which, 1).Bytes(); e.require(len(at) == 1 && int(at[0]) < len(columns)) {
			columns[at[0]]()
		}
	}
}
