package pod

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"podlink/engine/memory"
	"podlink/engine/status"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, time.Minute, time.Millisecond)
}

func assertCode(t *testing.T, want status.Code, err error) {
	t.Helper()
	assert.Equal(t, want, status.CodeOf(err), "error: %v", err)
}

// errOf drops the value of a call that should fail.
func errOf[T any](_ T, err error) error { return err }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type result[T any] struct {
	value T
	err   error
}

// start runs a call that may block. The function that it returns waits for it.
func start[T any](call func() (T, error)) func() (T, error) {
	done := make(chan result[T], 1)
	go func() {
		value, err := call()
		done <- result[T]{value, err}
	}()
	return func() (T, error) {
		r := <-done
		return r.value, r.err
	}
}

func randomBytes(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(rand.Uint32())}).Read(data)
	return data
}

func newCache(t *testing.T, budget int64) *Cache {
	cache := must(NewCache(budget, nil))
	t.Cleanup(cache.Unref)
	return cache
}

func program(code string) Program { return must(NewProgram([]byte(code), nil, false)) }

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

// hold compiles a key if need be, and returns a reference to it.
func hold(t *testing.T, c *Cache, key string, cores ...string) *Ref {
	t.Helper()
	ref, err := c.CompileIfKeyAbsent(t.Context(), Key{Prefix: key}, compiler(cores...))
	require.NoError(t, err)
	return ref
}

// put is hold, but keeps no reference.
func put(t *testing.T, c *Cache, key string, cores ...string) (uid int64) {
	t.Helper()
	ref := hold(t, c, key, cores...)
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
	defer must(p, err).Release()
	return string(p.Code().Bytes())
}

// read releases ref.
func read(ref *Ref, err error) string {
	defer must(ref, err).Release()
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
