package tensor

import (
	"slices"
	"strings"

	"podlink/engine/status"
)

// Structure returns the structure that gives a batch's tensors these names, in
// order. Python reads such a batch as arrays in dicts and lists. Names within one
// container, such as "meta.id" and "meta.tag", must follow one another.
func Structure(names ...string) (string, error) {
	structure, err := structureOf(names)
	return structure, status.Annotate(err, "name a batch's tensors")
}

func structureOf(names []string) (string, error) {
	if len(names) > MaxBatchTensors {
		return "", invalid("there are %d names, but the limit is %d", len(names), MaxBatchTensors)
	}
	paths, nameBytes := make([][]string, len(names)), 0
	for i, name := range names {
		if nameBytes += len(name); nameBytes > MaxNameBytes {
			return "", invalid("the names exceed the limit of %d bytes", MaxNameBytes)
		}
		keys, ok := splitName(name)
		if !ok {
			return "", invalid("%#.200q is not a name; write a path such as a.b[0], and a key with other punctuation as JSON in brackets: [\"a.b\"]", name)
		}
		if paths[i] = keys; len(keys) > MaxDepth {
			return "", invalid("%#.200q nests more than %d deep", name, MaxDepth)
		}
	}
	var structure strings.Builder
	if err := writeNode(&structure, paths, 0); err != nil {
		return "", err
	}
	if structure.Len() > MaxStructureBytes {
		return "", invalid("the structure has %d bytes, but the limit is %d", structure.Len(), MaxStructureBytes)
	}
	return structure.String(), nil
}

// writeNode describes paths that have their first depth keys in common.
func writeNode(out *strings.Builder, paths [][]string, depth int) error {
	if len(paths) == 1 && len(paths[0]) == depth {
		out.WriteString(`"array"`)
		return nil
	}
	keys, groups, err := groupByKey(paths, depth)
	if err != nil {
		return err
	}
	if len(keys) > 0 && slices.Equal(keys, positions(len(keys))) {
		out.WriteString(`["list"`)
	} else {
		out.WriteString(`["dict",[` + strings.Join(keys, ",") + "]")
	}
	for _, group := range groups {
		out.WriteByte(',')
		if err := writeNode(out, group, depth+1); err != nil {
			return err
		}
	}
	out.WriteByte(']')
	return nil
}

// groupByKey splits paths by their key at a depth.
func groupByKey(paths [][]string, depth int) (keys []string, groups [][][]string, err error) {
	seen, start := map[string]bool{}, 0
	for i, path := range paths {
		switch {
		case len(path) == depth:
			return nil, nil, invalid("%#.200q names a tensor, so no other name can equal it or continue it", joinKeys(path))
		case i > 0 && path[depth] == paths[i-1][depth]:
			groups[len(groups)-1] = paths[start : i+1]
		case seen[path[depth]]:
			return nil, nil, invalid("%#.200q comes twice; the names within a container must follow one another", joinKeys(path[:depth+1]))
		default:
			seen[path[depth]], start = true, i
			keys, groups = append(keys, path[depth]), append(groups, paths[i:i+1])
		}
	}
	return keys, groups, nil
}
