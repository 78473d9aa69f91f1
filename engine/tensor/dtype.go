package tensor

import "fmt"

// Kind is the family of a data type. The values are DLPack's type codes.
type Kind uint8

// The kinds. Opaque is for types that only the host's language knows.
const (
	Int Kind = iota
	Uint
	Float
	Opaque
	BFloat
	Complex
	Bool
	Float8E3M4
	Float8E4M3
	Float8E4M3B11FNUZ
	Float8E4M3FN
	Float8E4M3FNUZ
	Float8E5M2
	Float8E5M2FNUZ
	Float8E8M0FNU
)

// StringKind is the kind of String. DLPack has no such type, and its codes stay far below this one.
const StringKind Kind = 128

var kindNames = [...]string{
	"int", "uint", "float", "opaque", "bfloat", "complex", "bool",
	"float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz",
	"float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
}

// DType is the type of a tensor's items, in the machine's byte order.
type DType struct {
	Kind Kind
	Bits uint8
}

// The types that the engine itself makes tensors of.
var (
	Uint8   = DType{Uint, 8}
	Int64   = DType{Int, 64}
	Float32 = DType{Float, 32}
)

// String is the type whose items are runs of any bytes, each of its own length; see FromStrings.
// Its bits are those of an entry in the tensor's table.
var String = DType{StringKind, 8 * endBytes}

// Valid reports whether the kind is known and an item is a whole number of bytes.
func (d DType) Valid() bool {
	if d.Kind >= Bool {
		return int(d.Kind) < len(kindNames) && d.Bits == 8 || d == String
	}
	return d.Bits > 0 && d.Bits%8 == 0
}

// ItemBytes returns the size of one item.
func (d DType) ItemBytes() int { return int(d.Bits) / 8 }

// String returns the name that NumPy and ml_dtypes use, such as "bfloat16".
func (d DType) String() string {
	switch {
	case !d.Valid():
		return fmt.Sprintf("dtype(code %d, %d bits)", d.Kind, d.Bits)
	case d == String:
		return "string"
	case d.Kind >= Bool:
		return kindNames[d.Kind]
	default:
		return fmt.Sprintf("%s%d", kindNames[d.Kind], d.Bits)
	}
}
