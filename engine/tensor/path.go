package tensor

import (
	"strconv"
	"strings"
)

// A name is a path of keys, such as meta.ids[3]["a.b"]. Here each key is JSON text
// from canonicalKey, so the string "3" differs from the position 3.

// appendKey extends a name by one key.
func appendKey(name []byte, key string) []byte {
	word := strings.TrimPrefix(strings.TrimSuffix(key, `"`), `"`)
	if word == key || word == "" || strings.ContainsAny(word, `.[]\`) {
		return append(append(append(name, '['), key...), ']')
	}
	if len(name) > 0 {
		name = append(name, '.')
	}
	return append(name, word...)
}

func joinKeys(keys []string) string {
	var name []byte
	for _, key := range keys {
		name = appendKey(name, key)
	}
	return string(name)
}

// splitName undoes joinKeys. It also takes any key in brackets, however JSON spells it.
func splitName(name string) (keys []string, ok bool) {
	for name != "" {
		var key string
		if key, name, ok = cutKey(name, len(keys) == 0); !ok || !isJSON(key) {
			return nil, false
		}
		if key, ok = canonicalKey(key); !ok {
			return nil, false
		}
		keys = append(keys, key)
	}
	return keys, true
}

// cutKey takes the next key off a name, as text that may not be valid JSON.
func cutKey(name string, first bool) (key, rest string, ok bool) {
	if strings.HasPrefix(name, `["`) {
		end := 1 + quotedLen(name[1:])
		rest, ok = strings.CutPrefix(name[end:], "]")
		return name[1:end], rest, ok
	}
	if inside, found := strings.CutPrefix(name, "["); found {
		return strings.Cut(inside, "]")
	}
	name, dotted := strings.CutPrefix(name, ".")
	end := strings.IndexAny(name, `.[]\`)
	if end < 0 {
		end = len(name)
	}
	return `"` + name[:end] + `"`, name[end:], end > 0 && dotted != first
}

// positions returns the keys of a list of n items.
func positions(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = strconv.Itoa(i)
	}
	return keys
}
