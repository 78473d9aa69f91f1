package tensor

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
)

var namings = []struct {
	name, structure string
	names           []string
}{
	{"no structure is a list", ``, []string{"[0]", "[1]"}},
	{"a lone value has the empty name", `"number"`, []string{""}},
	{"None and empty containers have no tensor", `["dict",["a","b","c"],null,["list"],"str"]`, []string{"c"}},
	{
		"containers nest",
		`["dict",["x","m"],"array",["dict",["ids","p"],["tuple","bytes","bigint"],["namedtuple","P",["u"],"scalar"]]]`,
		[]string{"x", "m.ids[0]", "m.ids[1]", "m.p.u"},
	},
	{"an opaque type is one tensor", `["list",["array",["fields",8,false,["a","<M8[s]",0]]],["scalar","|S2"]]`, []string{"[0]", "[1]"}},
	{"an integer key differs from its digits", `["dict",[-1,"-1",123456789012345678901],"array","array","array"]`, []string{"[-1]", "-1", "[123456789012345678901]"}},
	{
		"keys that would be misread are quoted",
		`["dict",["a.b","","[0]","q\"\\","\n\u0000"],"array","array","array","array","array"]`,
		[]string{`["a.b"]`, `[""]`, `["[0]"]`, `["q\"\\"]`, `["\u000a\u0000"]`},
	},
	{
		"escapes are undone, but for lone surrogates",
		`["dict",["\u00e9 \/","\ud83d\ude00","\uD800","\udc00\ud800"],"array","array","array","array"]`,
		[]string{"é /", "😀", `["\ud800"]`, `["\udc00\ud800"]`},
	},
	{"white space does not count", " [ \"dict\" , [ \"a\" ] ,\n[ \"list\" , \"array\" ] ] ", []string{"a[0]"}},
	{
		"ragged rows in columns",
		`["dict",["ids"],` + inColumns(`["list",["list","number"]]`) + "]",
		[]string{"ids[lengths]", "ids[][lengths]", "ids[][]"},
	},
	{
		"records and mixed values in columns",
		inColumns(`["list",["records",["dict",["b","v"]],"bytes",["mixed",null,["dict",["k"],"str"]]]]`),
		[]string{"[lengths]", "[].b[lengths]", "[].b", "[].v[kinds]", "[].v[kind 0]", "[].v[kind 1][lengths]", "[].v[kind 1][]"},
	},
}

func TestNames(t *testing.T) {
	for _, tt := range namings {
		t.Run(tt.name, func(t *testing.T) {
			names, err := Names(tt.structure, len(tt.names))
			require.NoError(t, err)
			assert.Equal(t, tt.names, names)
			for want, name := range tt.names {
				got, err := Index(tt.structure, len(tt.names), name)
				require.NoError(t, err)
				assert.Equal(t, want, got, name)
			}
		})
	}
}

func nested(head string, depth int, leaf string) string {
	return strings.Repeat("["+head+",", depth) + leaf + strings.Repeat("]", depth)
}

var malformedStructures = map[string]string{
	`["list","array"`:                     "is not JSON",
	"\"\xff\"":                            "is not JSON in UTF-8",
	`["list"]`:                            "describes 0 tensors, but the batch has 1",
	`["list","str","str"]`:                "more tensors than the 1",
	`["dict",["a"],["set","array"]]`:      "at `a`: `[\"set\",\"array\"]` is not a known node",
	`{"a":"array"}`:                       "not a known node",
	`[]`:                                  "not a known node",
	`["namedtuple","P"]`:                  "not a known node",
	`["dict",["a","b"],"array"]`:          "not a list of 1 keys",
	`["dict","a","array"]`:                "not a list of 1 keys",
	`["dict",[1.5],"array"]`:              "neither a string nor an integer",
	`["dict",["a","\u0061"],null,"str"]`:  "comes twice",
	inColumns(`"array"`):                  "not a known column",
	inColumns(`["records",[],"str"]`):     "not a known column",
	inColumns(`["mixed",["mixed",null]]`): "directly inside another",
	nested(`"list"`, MaxDepth+1, `"str"`): "nests more than 32 deep",
	nested(`"list"`, MaxDepth, inColumns(`["list","str"]`)): "nests more than 32 deep",
}

func assertInvalid(t *testing.T, err error, why string) {
	t.Helper()
	assert.Equal(t, status.InvalidArgument, status.CodeOf(err), why)
	assert.ErrorContains(t, err, why)
}

func TestAMalformedStructureIsRefusedWithItsFault(t *testing.T) {
	for structure, why := range malformedStructures {
		_, err := Names(structure, 1)
		assertInvalid(t, err, why)
	}
}

func TestTheLimitsOfAStructure(t *testing.T) {
	_, err := Names(nested(`"list"`, MaxDepth, `"str"`), 1)
	require.NoError(t, err)
	_, err = Names("", MaxBatchTensors+1)
	assertInvalid(t, err, "the limits are")
	_, err = Names(strings.Repeat(" ", MaxStructureBytes)+"null", 0)
	assertInvalid(t, err, "the limits are")

	const values = 1024
	longKey := strings.Repeat("k", MaxNameBytes/values)
	_, err = Names(`["dict",["`+longKey+`"],["list"`+strings.Repeat(`,"str"`, values)+"]]", values)
	assertInvalid(t, err, "exceed the limit")
}

func TestFindTakesAnySpellingAndSaysWhatThereIs(t *testing.T) {
	b := Batch{[]Tensor{counts(1), counts(2), counts(3)}, `["dict",["é","a.b","ids"],"array","array",["list","array"]]`}
	for name, want := range map[string]int{`["\u00e9"]`: 0, `["a\u002eb"]`: 1, `["ids"][0]`: 2} {
		found, err := b.Find(name)
		require.NoError(t, err)
		assert.Equal(t, b.Tensors[want], found, name)
	}
	for name, examples := range map[string]string{"a.b": "[`é` `[\"a.b\"]` `ids[0]`]", "ids": "include [`ids[0]`]", `["`: "`é`"} {
		_, err := b.Find(name)
		assert.Equal(t, status.NotFound, status.CodeOf(err), name)
		assert.ErrorContains(t, err, examples)
	}
}

func TestStructure(t *testing.T) {
	for want, names := range map[string][]string{
		`["dict",[]]`:                        {},
		`"array"`:                            {""},
		`["dict",["x","y"],"array","array"]`: {"x", "y"},
		`["list","array",["dict",["a"],"array"]]`:       {"[0]", "[1].a"},
		`["dict",[1,0],"array","array"]`:                {"[1]", "[0]"},
		`["dict",["a.b","\u0000"],"array","array"]`:     {`["a.b"]`, `["\u0000"]`},
		`["dict",["m"],["list","array","array"]]`:       {"m[0]", `["m"][1]`},
		`["dict",["0"],["dict",["two words"],"array"]]`: {"0.two words"},
	} {
		got, err := Structure(names...)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestNamesThatMakeNoStructureAreRefused(t *testing.T) {
	for _, name := range []string{".a", "a.", "a..b", "a[", "a[]", "a[01]", "a[-0]", "a[1.0]", "a[ 1]", "a[0]b", "a]", `a"b`, `a\n`, "a\n", "\xff", `["a`, `["a"`, `["\x"]`, "a[lengths]"} {
		_, err := Structure(name)
		assertInvalid(t, err, "is not a name")
	}
	for why, names := range map[string][]string{
		"`a` names a tensor":       {"a", "a"},
		"`b` names a tensor":       {"b.x", "b"},
		"`m` comes twice":          {"m.x", "y", "m.z"},
		"nests more than 32 deep":  {strings.Repeat("[0]", MaxDepth+1)},
		"65537 names":              make([]string, MaxBatchTensors+1),
		"but the limit is 8388608": {strings.Repeat("k", MaxStructureBytes)},
	} {
		_, err := Structure(names...)
		assertInvalid(t, err, why)
	}
}

func FuzzNames(f *testing.F) {
	for _, tt := range namings {
		f.Add(tt.structure, uint8(len(tt.names)))
	}
	for structure := range malformedStructures {
		f.Add(structure, uint8(1))
	}
	f.Fuzz(func(t *testing.T, structure string, count uint8) {
		names, err := Names(structure, int(count))
		if err != nil {
			require.Equal(t, status.InvalidArgument, status.CodeOf(err))
			return
		}
		require.Len(t, slices.Compact(slices.Sorted(slices.Values(names))), int(count), "the names must differ: %q", names)
		require.NotContains(t, strings.Join(names, ""), "\x00")
		if !strings.Contains(structure, columnsNode) {
			rebuilt, err := Structure(names...)
			require.NoError(t, err)
			again, err := Names(rebuilt, int(count))
			require.NoError(t, err)
			require.Equal(t, names, again)
		}
	})
}

func FuzzStructure(f *testing.F) {
	for _, tt := range namings {
		f.Add(strings.Join(tt.names, "|"))
	}
	f.Fuzz(func(t *testing.T, joined string) {
		names := strings.Split(joined, "|")
		structure, err := Structure(names...)
		if err != nil {
			require.Equal(t, status.InvalidArgument, status.CodeOf(err))
			return
		}
		for want, name := range names {
			got, err := Index(structure, len(names), name)
			require.NoError(t, err)
			require.Equal(t, want, got, "%q in %s", name, structure)
		}
	})
}
