package pod

import (
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// start runs a call that may block. The function that it returns waits for it.
func start[T any](run func() (T, error)) func() (T, error) {
	var value T
	done := testkit.Start(func() (err error) {
		value, err = run()
		return err
	})
	return func() (T, error) {
		err := <-done
		return value, err
	}
}

func newCache(t *testing.T, budget int64) *Cache {
	cache := testkit.Must(NewCache(budget, nil))
	t.Cleanup(cache.Unref)
	return cache
}

func program(code string) Program { return testkit.Must(NewProgram([]byte(code), nil, false)) }

// watchedProgram calls unloaded after its last release.
func watchedProgram(code []byte, unloaded func()) Program {
	return Program{present: true, data: memory.Wrap(code, unloaded), codeBytes: len(code)}
}

// compiler gives each core a main program.
func compiler(cores ...string) func(*Compilation) error {
	return func(k *Compilation) error {
		for _, code := range cores {
			if err := k.Add(Main, program(code)); err != nil {
				return err
			}
		}
		return nil
	}
}

func mustNotCompile(*Compilation) error { return status.Errorf(status.Internal, "compiled again") }

// pin compiles a key if need be, and returns a reference to it.
func pin(t *testing.T, c *Cache, key string, cores ...string) *Ref {
	t.Helper()
	ref, err := c.CompileIfKeyAbsent(t.Context(), Key{Prefix: key}, compiler(cores...))
	require.NoError(t, err)
	return ref
}

// put is pin, but keeps no reference.
func put(t *testing.T, c *Cache, key string, cores ...string) (uid int64) {
	t.Helper()
	ref := pin(t, c, key, cores...)
	defer ref.Release()
	return ref.UID()
}

func begin(t *testing.T, c *Cache, key string) *Compilation {
	t.Helper()
	_, compilation, err := c.Begin(t.Context(), Key{Prefix: key})
	require.NoError(t, err)
	require.NotNil(t, compilation)
	t.Cleanup(compilation.Abandon)
	return compilation
}

// codeOf releases p.
func codeOf(p Program, err error) string {
	defer testkit.Must(p, err).Release()
	return string(p.Code().Bytes())
}

// read releases ref.
func read(ref *Ref, err error) string {
	defer testkit.Must(ref, err).Release()
	return codeOf(ref.Get())
}

// present lists which of the keys can be looked up.
func present(c *Cache, keys ...string) []string {
	found := []string{}
	for _, key := range keys {
		if ref, err := c.Lookup(key + ":0"); err == nil {
			found = append(found, key)
			ref.Release()
		}
	}
	return found
}
