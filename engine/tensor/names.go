package tensor

import (
	"fmt"
	"slices"
	"strings"

	"podlink/engine/status"
)

// Names returns the name of each tensor in a batch with this structure and count.
// A name is a path of keys and positions, such as "meta.ids[3]", and no two are
// equal. docs/batches.md has the rules. A malformed structure is INVALID_ARGUMENT.
func Names(structure string, count int) ([]string, error) {
	n := namer{count: count}
	if err := n.batch(structure); err != nil {
		return nil, status.Annotate(err, "read a batch's structure")
	}
	return n.names, nil
}

// Index returns the place of a name among Names, or NOT_FOUND. It reads the whole
// structure, so call Names once to find many tensors.
func Index(structure string, count int, name string) (int, error) {
	names, err := Names(structure, count)
	if err != nil {
		return 0, err
	}
	if keys, ok := splitName(name); ok {
		name = joinKeys(keys)
	}
	if i := slices.Index(names, name); i >= 0 {
		return i, nil
	}
	// The name may be that of a container, whose tensors are then the best examples.
	first := max(0, slices.IndexFunc(names, func(other string) bool {
		return strings.HasPrefix(other, name+".") || strings.HasPrefix(other, name+"[")
	}))
	return 0, status.Errorf(status.NotFound, "the batch has no tensor named %#.200q; its %d names include %#.100q", name, count, names[first:min(first+8, count)])
}

// namer walks a structure, and names the tensors as it meets them.
type namer struct {
	count     int
	path      []byte // the name of the value that is being entered
	names     []string
	nameBytes int
}

func invalid(format string, args ...any) error {
	return status.Errorf(status.InvalidArgument, format, args...)
}

// malformed describes a fault of the value at the present path.
func (n *namer) malformed(format string, args ...any) error {
	if len(n.path) == 0 {
		return invalid(format, args...)
	}
	return status.Annotate(invalid(format, args...), "at %#.200q", n.path)
}

func (n *namer) batch(structure string) (err error) {
	switch {
	case n.count < 0 || n.count > MaxBatchTensors || len(structure) > MaxStructureBytes:
		return invalid("it has %d bytes for %d tensors, but the limits are %d and %d", len(structure), n.count, MaxStructureBytes, MaxBatchTensors)
	case structure == "":
		structure = `["list"` + strings.Repeat(`,"array"`, n.count) + "]"
	case !isJSON(structure):
		return invalid("%.80q is not JSON in UTF-8", structure)
	}
	if err = n.node(strings.TrimSpace(structure), 0); err == nil && len(n.names) < n.count {
		err = invalid("it describes %d tensors, but the batch has %d", len(n.names), n.count)
	}
	return err
}

// add names the next tensor.
func (n *namer) add(suffix string) error {
	switch n.nameBytes += len(n.path) + len(suffix); {
	case len(n.names) == n.count:
		return invalid("it describes more tensors than the %d that the batch has", n.count)
	case n.nameBytes > MaxNameBytes:
		return invalid("the names of its tensors exceed the limit of %d bytes", MaxNameBytes)
	}
	n.names = append(n.names, string(n.path)+suffix)
	return nil
}

// walker is node or column. depth counts the containers around the value.
type walker func(value string, depth int) error

func (n *namer) node(node string, depth int) error {
	switch node {
	case "null":
		return nil
	case `"array"`, `"scalar"`, `"number"`, `"bigint"`, `"bytes"`, `"str"`:
		return n.add("")
	}
	parts, _ := items(node)
	if len(parts) == 2 {
		switch parts[0] {
		case `"array"`, `"scalar"`:
			return n.add("")
		case columnsNode:
			return n.column(parts[1], depth)
		}
	}
	if len(parts) == 0 || headParts[parts[0]] == 0 || headParts[parts[0]] > len(parts) {
		return n.malformed("%#.80q is not a known node", node)
	}
	head := headParts[parts[0]]
	return n.children(parts[:head], parts[head:], depth, n.node)
}

// children walks the values of a container, each under its key.
func (n *namer) children(head, values []string, depth int, walk walker) error {
	if depth == MaxDepth {
		return n.tooDeep()
	}
	parent := len(n.path)
	keys, err := n.keysOf(head, len(values))
	for i := 0; err == nil && i < len(values); i++ {
		n.path = appendKey(n.path[:parent], keys[i])
		err = walk(values[i], depth+1)
	}
	return err
}

func (n *namer) tooDeep() error { return n.malformed("it nests more than %d deep", MaxDepth) }

// keysOf reads the head of a container of count values.
func (n *namer) keysOf(head []string, count int) ([]string, error) {
	if len(head) == 1 {
		return positions(count), nil
	}
	keys, isArray := items(head[len(head)-1])
	if !isArray || len(keys) != count {
		return nil, n.malformed("%#.80q is not a list of %d keys, one for each value", head[len(head)-1], count)
	}
	seen := make(map[string]bool, count)
	for i, spelled := range keys {
		key, ok := canonicalKey(spelled)
		switch {
		case !ok:
			return nil, n.malformed("the key %#.80q is neither a string nor an integer", spelled)
		case seen[key]:
			return nil, n.malformed("the key %#.80q comes twice", key)
		}
		keys[i], seen[key] = key, true
	}
	return keys, nil
}

// The parts of a column's names that stand for no key.
const (
	everyItem     = "[]"
	lengthsSuffix = "[lengths]"
	kindsSuffix   = "[kinds]"
)

func (n *namer) column(column string, depth int) error {
	switch column {
	case "null", `"number"`, `"scalar"`, `"str"`:
		return n.add("")
	case `"bytes"`, `"bigint"`:
		if err := n.add(lengthsSuffix); err != nil {
			return err
		}
		return n.add("")
	}
	switch parts, _ := items(column); {
	case len(parts) < 2:
	case parts[0] == `"mixed"`:
		return n.mixed(parts[1:], depth)
	case parts[0] == `"records"`:
		if head, _ := items(parts[1]); len(parts) > 2 && len(head) > 0 && isColumnHead(head[0], len(head)) {
			return n.children(head, parts[2:], depth, n.column)
		}
	case depth == MaxDepth:
		return n.tooDeep()
	case isColumnHead(parts[0], len(parts)-1):
		if err := n.add(lengthsSuffix); err != nil {
			return err
		}
		n.path = append(n.path, everyItem...)
		return n.column(parts[len(parts)-1], depth+1)
	}
	return n.malformed("%#.80q is not a known column", column)
}

func isColumnHead(tag string, parts int) bool {
	return tag != `"namedtuple"` && headParts[tag] == parts
}

func (n *namer) mixed(columns []string, depth int) error {
	parent, err := len(n.path), n.add(kindsSuffix)
	for i := 0; err == nil && i < len(columns); i++ {
		// A mixed column adds no depth, so a chain of them would have no limit.
		if parts, _ := items(columns[i]); len(parts) > 0 && parts[0] == `"mixed"` {
			return n.malformed("a mixed column is directly inside another")
		}
		n.path = fmt.Appendf(n.path[:parent], "[kind %d]", i)
		err = n.column(columns[i], depth)
	}
	return err
}
