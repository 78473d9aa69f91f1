package tensor

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// A structure is read in place, and not by json.Unmarshal. That replaces the lone
// surrogates which Python's strings may hold, and so would make distinct keys equal.
// Apart from isJSON, these functions need text that has passed it.

func isJSON(text string) bool { return utf8.ValidString(text) && json.Valid([]byte(text)) }

// items splits an array into the texts of its items. It is false for any other value.
func items(value string) (parts []string, isArray bool) {
	if value = strings.TrimSpace(value); !strings.HasPrefix(value, "[") {
		return nil, false
	}
	start, depth := 1, 0
	for i := 1; i < len(value); i++ {
		switch c := value[i]; {
		case c == '"':
			i += quotedLen(value[i:]) - 1
		case depth == 0 && (c == ',' || c == ']'):
			if part := strings.TrimSpace(value[start:i]); part != "" {
				parts = append(parts, part)
			}
			start = i + 1
		case c == '[' || c == '{':
			depth++
		case c == ']' || c == '}':
			depth--
		}
	}
	return parts, true
}

// quotedLen measures the string that text starts with. If that does not end, it is all of text.
func quotedLen(text string) int {
	for i := 1; i < len(text); i++ {
		switch text[i] {
		case '\\':
			i++
		case '"':
			return i + 1
		}
	}
	return len(text)
}

// canonicalKey gives all spellings of a string or an integer one text. It is
// false for any other value.
func canonicalKey(value string) (key string, ok bool) {
	switch {
	case !strings.HasPrefix(value, `"`):
		return value, value != "-0" && value != "" && strings.Trim(value, "-0123456789") == ""
	case !strings.Contains(value, `\`):
		return value, true
	}
	quoted := []byte{'"'}
	for _, r := range unquote(value) {
		switch {
		case r == '"' || r == '\\':
			quoted = append(quoted, '\\', byte(r))
		case r < ' ' || utf16.IsSurrogate(r):
			quoted = fmt.Appendf(quoted, `\u%04x`, r)
		default:
			quoted = utf8.AppendRune(quoted, r)
		}
	}
	return string(quoted) + `"`, true
}

// unquote returns the characters of a string, with its lone surrogates.
func unquote(value string) (characters []rune) {
	for rest := value[1 : len(value)-1]; rest != ""; {
		r, size := utf8.DecodeRuneInString(rest)
		if strings.HasPrefix(rest, `\u`) {
			code, _ := strconv.ParseUint(rest[2:6], 16, 16)
			r, size = rune(code), 6
		} else if r == '\\' {
			r, size = rune("\"\\/\b\f\n\r\t"[strings.IndexByte(`"\/bfnrt`, rest[1])]), 2
		}
		rest = rest[size:]
		if last := len(characters) - 1; last >= 0 && utf16.DecodeRune(characters[last], r) != utf8.RuneError {
			characters[last] = utf16.DecodeRune(characters[last], r)
		} else {
			characters = append(characters, r)
		}
	}
	return characters
}
