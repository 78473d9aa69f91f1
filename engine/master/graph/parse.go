package graph

import (
	"bytes"
	"strings"

	"podlink/engine/master"
	"podlink/engine/status"
)

// Limits on a session's graph, with all its extensions.
const (
	MaxBytes = 16 << 20
	MaxNames = 1 << 18
)

// statement is one line of a graph.
type statement struct {
	line     int
	label    string   // of a node without outputs
	outputs  []string // or the inputs of the graph, if there is no function
	function string
	inputs   []string
	after    []string
}

func parse(text []byte) ([]statement, error) {
	var statements []statement
	number, names := 0, 0
	for line := range bytes.Lines(text) {
		number++
		line, _, _ = bytes.Cut(line, []byte("#"))
		if line = bytes.TrimSpace(line); len(line) == 0 {
			continue
		}
		p := parser{rest: string(line)}
		s := p.statement()
		if p.wanted != "" {
			return nil, invalid(number, "%s is expected at %.40q", p.wanted, p.rest)
		}
		if names += max(len(s.outputs), 1); names > MaxNames {
			return nil, errTooManyNames
		}
		s.line = number
		statements = append(statements, s)
	}
	return statements, nil
}

var errTooManyNames = status.Errorf(status.ResourceExhausted, "the graph has more than %d names, which is the limit", MaxNames)

func invalid(line int, format string, args ...any) error {
	return status.Annotate(status.Errorf(status.InvalidArgument, format, args...), "line %d of the graph", line)
}

// parser reads one line. After its first failure it reads nothing.
type parser struct {
	rest   string
	wanted string // what was missing
}

func (p *parser) statement() (s statement) {
	first := p.name()
	switch {
	case first == "input" && p.nameLength() > 0:
		s.outputs = p.names(p.name())
	case p.accept(":"):
		s.label = first
		p.call(&s)
	default:
		s.outputs = p.names(first)
		p.expect("=")
		p.call(&s)
	}
	if p.rest != "" {
		p.fail("the end of the line")
	}
	return s
}

func (p *parser) call(s *statement) {
	s.function = p.name()
	p.expect("(")
	if !p.accept(")") {
		s.inputs = p.names(p.name())
		p.expect(")")
	}
	if p.rest[:p.nameLength()] == "after" && p.accept("after") {
		s.after = p.names(p.name())
	}
}

func (p *parser) names(first string) []string {
	names := []string{first}
	for p.accept(",") {
		if names = append(names, p.name()); len(names) > master.MaxNames {
			p.fail("the end of a list of 65536 names")
		}
	}
	return names
}

func (p *parser) name() string {
	n := p.nameLength()
	if n == 0 || n > master.MaxNameBytes {
		p.fail("a name of 1 to 256 letters, digits and _ . / -")
		return ""
	}
	name := p.rest[:n]
	p.accept(name)
	return name
}

func (p *parser) nameLength() int {
	if n := strings.IndexFunc(p.rest, outsideNames); n >= 0 {
		return n
	}
	return len(p.rest)
}

func outsideNames(r rune) bool {
	letter := 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z'
	return !letter && !strings.ContainsRune("0123456789_./-", r)
}

func (p *parser) accept(token string) bool {
	rest, found := strings.CutPrefix(p.rest, token)
	if !found || p.wanted != "" {
		return false
	}
	p.rest = strings.TrimLeft(rest, " \t")
	return true
}

func (p *parser) expect(token string) {
	if !p.accept(token) {
		p.fail(`"` + token + `"`)
	}
}

func (p *parser) fail(wanted string) {
	if p.wanted == "" {
		p.wanted = wanted
	}
}
