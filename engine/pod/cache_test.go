package pod

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

func TestTheBudgetIsZeroOrMore(t *testing.T) {
	testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(NewCache(-1, nil)))
	c := newCache(t, 0)
	put(t, c, "a", "1")
	assert.Equal(t, []string{"a"}, present(c, "a"))
}

func TestAnEntryHasAProgramAndAProtoKeyForEachCore(t *testing.T) {
	c := newCache(t, 100)
	ref, err := c.CompileIfKeyAbsent(t.Context(), Key{Prefix: "k"}, func(k *Compilation) error {
		return errors.Join(k.Add(Main, program("zero")), k.Add(Main, testkit.Must(NewProgram([]byte("one"), []byte("hlo"), true))))
	})
	require.NoError(t, err)
	defer ref.Release()

	assert.GreaterOrEqual(t, ref.UID(), int64(0))
	assert.NotEqual(t, ref.UID(), put(t, newCache(t, 100), "k", "zero"), "uids are random")
	assert.Equal(t, []string{"k:0", "k:1"}, []string{ref.ProtoKey(0), ref.ProtoKey(1)})
	assert.False(t, ref.Cores()[0].Main.MayModifyVariables)
	assert.True(t, ref.Cores()[1].Main.MayModifyVariables)
	assert.Equal(t, "hlo", string(ref.Cores()[1].Main.Metadata().Bytes()))
	assert.Equal(t, "one", read(c.Lookup("k:1")))
	assert.Equal(t, "zero", read(c.LookupUID(ref.UID(), 0)))
	assert.EqualValues(t, 10, c.Stats().Bytes)
}

func TestLookupsMissWhatIsUnknownOrStillCompiling(t *testing.T) {
	c := newCache(t, 100)
	uid := put(t, c, "k", "x")
	require.NoError(t, begin(t, c, "half").Add(Main, program("first core")))
	for _, key := range []string{"other:0", "k:1", "k:-1", "k:00", "k:+0", "k:", "k", "0", "", "half:0"} {
		testkit.RequireCode(t, status.NotFound, testkit.ErrOf(c.Lookup(key)))
	}
	testkit.RequireCode(t, status.NotFound, testkit.ErrOf(c.LookupUID(uid+1, 0)))
	testkit.RequireCode(t, status.NotFound, testkit.ErrOf(c.LookupUID(uid, 1)))
	testkit.RequireCode(t, status.NotFound, testkit.ErrOf(c.LookupUID(uid, -1)))
}

func TestSubEntriesShareTheEntrysLifetime(t *testing.T) {
	c := newCache(t, 100)
	unloaded := false
	ref, err := c.CompileIfKeyAbsent(t.Context(), Key{Prefix: "k"}, func(k *Compilation) error {
		testkit.RequireCode(t, status.InvalidArgument, k.Add(Sharding, program("before any core")))
		testkit.RequireCode(t, status.InvalidArgument, k.Add(0, program("no target")))
		require.NoError(t, k.Add(Main, program("main")))
		require.NoError(t, k.Add(Sharding, watchedProgram([]byte("shard"), func() { unloaded = true })))
		testkit.RequireCode(t, status.InvalidArgument, k.Add(Sharding, program("twice")))
		return nil
	})
	require.NoError(t, err)

	require.NoError(t, ref.ToSubEntryRef(Sharding))
	assert.Equal(t, "shard", codeOf(ref.Get()))
	require.NoError(t, ref.ToSubEntryRef(Unsharding))
	assert.True(t, testkit.Must(ref.Get()).IsEmpty())
	testkit.RequireCode(t, status.InvalidArgument, ref.ToSubEntryRef(0))
	testkit.RequireCode(t, status.InvalidArgument, ref.ToSubEntryRef(4))
	require.NoError(t, ref.ToSubEntryRef(Main))
	assert.Equal(t, "main", codeOf(ref.Get()))

	require.NoError(t, c.MarkEntryForEviction(ref.UID()))
	assert.False(t, unloaded)
	ref.Release()
	assert.True(t, unloaded)
	testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(ref.Get()))
}

func constKey(prefix, session, fingerprint string, computed *int) Key {
	return Key{Prefix: prefix, HasGuaranteedConst: true, SessionHandle: session, Fingerprint: func() (string, error) {
		*computed++
		return fingerprint, nil
	}}
}

func TestKeysWithConstantsMatchBySessionAndThenByFingerprint(t *testing.T) {
	tests := []struct {
		name, prefix, session, fingerprint string
		wantHit                            bool
		wantComputed                       int
	}{
		{"the session matches without a fingerprint", "ab", "c", "other", true, 0},
		{"another session matches by fingerprint", "ab", "other", "f", true, 1},
		{"neither matches", "ab", "other", "other", false, 1},
		{"the prefix must match too", "other", "c", "f", false, 1},
		{"prefix and session do not run together", "a", "bc", "other", false, 1},
		{"prefix and fingerprint do not run together", "a", "other", "bf", false, 1},
		{"a session is not a fingerprint", "ab", "f", "c", false, 1},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			c, computed := newCache(t, 100), 0
			assert.Equal(t, "first", read(c.CompileIfKeyAbsent(t.Context(), constKey("ab", "c", "f", new(int)), compiler("first"))))
			assert.Equal(t, "first", read(c.Lookup("ab|c|f:0")))
			got := read(c.CompileIfKeyAbsent(t.Context(), constKey(tt.prefix, tt.session, tt.fingerprint, &computed), compiler("second")))
			assert.Equal(t, tt.wantHit, got == "first")
			assert.Equal(t, tt.wantComputed, computed)
		})
	}
}

func TestAFingerprintRunsWithNoLockHeld(t *testing.T) {
	c := newCache(t, 100)
	key := Key{Prefix: "p", HasGuaranteedConst: true, SessionHandle: "s", Fingerprint: func() (string, error) {
		read(c.CompileIfKeyAbsent(t.Context(), constKey("p", "s", "inner", new(int)), compiler("meanwhile")))
		return "outer", nil
	}}
	assert.Equal(t, "meanwhile", read(c.CompileIfKeyAbsent(t.Context(), key, mustNotCompile)))
}

func TestBadKeysAreRefused(t *testing.T) {
	long := strings.Repeat("k", MaxKeyBytes+1)
	c := newCache(t, 100)
	for _, key := range []Key{{Prefix: long}, {HasGuaranteedConst: true}, constKey("p", long, "f", new(int)), constKey("p", "s", long, new(int))} {
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(c.CompileIfKeyAbsent(t.Context(), key, mustNotCompile)))
	}
}

func TestAnyTwoKeysHaveDifferentProtoKeys(t *testing.T) {
	parts := []string{""}
	for i := 0; len(parts[i]) < 4; i++ {
		parts = append(parts, parts[i]+"|", parts[i]+"1")
	}
	seen := map[string]identity{}
	note := func(id identity) {
		if other, taken := seen[id.name()]; taken {
			t.Fatalf("%+v and %+v are both %q", id, other, id.name())
		}
		seen[id.name()] = id
	}
	for _, prefix := range parts {
		for _, session := range parts {
			for _, fingerprint := range parts {
				note(identity{prefix, session, fingerprint, true})
			}
		}
	}
	// A prefix alone may spell out any of those names.
	for name := range seen {
		parts = append(parts, name)
	}
	slices.Sort(parts)
	for _, prefix := range slices.Compact(parts) {
		note(identity{prefix: prefix})
	}
}

func TestKeysMayHoldAnyBytes(t *testing.T) {
	c := newCache(t, 1000)
	read(c.CompileIfKeyAbsent(t.Context(), constKey("a", "b", "c", new(int)), compiler("with constants")))
	for _, key := range []string{"a|b", "a|b|c", "\x00\xff:0", ":", ""} {
		ref := pin(t, c, key, "for "+key)
		assert.Equal(t, "for "+key, read(c.Lookup(ref.ProtoKey(0))))
		ref.Release()
	}
	assert.Equal(t, "for a|b", read(c.Lookup("a|b:0")))
}

func waitFor(ctx context.Context, c *Cache, key string, compile func(*Compilation) error) func() (*Ref, error) {
	defer synctest.Wait()
	return start(func() (*Ref, error) { return c.CompileIfKeyAbsent(ctx, Key{Prefix: key}, compile) })
}

func TestWaitersShareOneCompilationWhileOtherKeysProceed(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		c := newCache(t, 0)
		first := begin(t, c, "k")
		waiters := []func() (*Ref, error){waitFor(t.Context(), c, "k", mustNotCompile), waitFor(t.Context(), c, "k", mustNotCompile)}
		put(t, c, "other", "x")
		assert.Equal(t, 2, c.Stats().Waiting)

		require.NoError(t, first.Add(Main, program("shared")))
		testkit.Must(first.Complete()).Release()
		put(t, c, "evicts it at once", "x")
		for _, wait := range waiters {
			assert.Equal(t, "shared", read(wait()))
		}
		assert.Empty(t, present(c, "k"))
	})
}

func TestAFailureReachesWaitersGivesNoReferenceAndIsNotCached(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		c, unloaded := newCache(t, 100), false
		first := begin(t, c, "k")
		wait := waitFor(t.Context(), c, "k", mustNotCompile)
		require.NoError(t, first.Add(Main, watchedProgram([]byte("partial"), func() { unloaded = true })))
		failure := &status.Error{Code: status.Unknown, Message: "bad op", Type: "ValueError"}
		first.Fail(failure)

		ref, err := wait()
		assert.Nil(t, ref)
		assert.Same(t, failure, err)
		assert.True(t, unloaded)
		assert.Equal(t, CacheStats{BudgetBytes: 100, Compilations: 1, Failures: 1}, c.Stats())
		assert.Equal(t, "again", read(c.CompileIfKeyAbsent(t.Context(), Key{Prefix: "k"}, compiler("again"))))
	})
}

func TestACompilerThatGivesNoProgramFails(t *testing.T) {
	c := newCache(t, 100)
	testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(c.CompileIfKeyAbsent(t.Context(), Key{Prefix: "k"}, compiler())))
	assert.Zero(t, c.Stats().Compiling)
}

func TestOneWaiterTakesOverAndTheLateResultIsDropped(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		c := newCache(t, 100)
		first := begin(t, c, "k")
		require.NoError(t, first.Add(Main, program("stale")))
		ctx, cancel := context.WithCancel(t.Context())
		leaver := waitFor(ctx, c, "k", mustNotCompile)
		heir, other := waitFor(t.Context(), c, "k", compiler("heir's")), waitFor(t.Context(), c, "k", mustNotCompile)
		cancel()
		testkit.RequireCode(t, status.Cancelled, testkit.ErrOf(leaver()))

		first.Abandon()
		testkit.RequireCode(t, status.Aborted, first.Add(Main, program("late")))
		testkit.RequireCode(t, status.Aborted, testkit.ErrOf(first.Complete()))
		first.Fail(errors.New("late"))
		assert.Equal(t, "heir's", read(heir()))
		assert.Equal(t, "heir's", read(other()))
		assert.EqualValues(t, 1, c.Stats().Takeovers)
	})
}

func TestAPanickingCompilerLeavesTheKeyFree(t *testing.T) {
	c := newCache(t, 100)
	assert.Panics(t, func() {
		_, _ = c.CompileIfKeyAbsent(t.Context(), Key{Prefix: "k"}, func(*Compilation) error { panic("oops") })
	})
	assert.Zero(t, c.Stats().Compiling)
}

func TestAMissIsNotFoundWhileCompilationIsDisabled(t *testing.T) {
	c := newCache(t, 100)
	put(t, c, "known", "x")
	c.SetCompilationDisabled(true)
	assert.Equal(t, "x", read(c.CompileIfKeyAbsent(t.Context(), Key{Prefix: "known"}, mustNotCompile)))
	err := testkit.ErrOf(c.CompileIfKeyAbsent(t.Context(), Key{Prefix: "new", DebugString: "step 7"}, mustNotCompile))
	testkit.RequireCode(t, status.NotFound, err)
	assert.ErrorContains(t, err, "step 7")
	c.SetCompilationDisabled(false)
	put(t, c, "new", "y")
}

func TestManualReferences(t *testing.T) {
	c := newCache(t, 0)
	first, second := pin(t, c, "k", "x"), pin(t, c, "k")
	uid := first.UID()
	first.KeepManually()
	second.KeepManually()
	testkit.RequireCode(t, status.Internal, c.MarkEntryForEviction(uid))
	testkit.RequireCode(t, status.NotFound, c.Release(uid+1))

	pinned := testkit.Must(c.Lookup("k:0"))
	put(t, c, "newer", "y")
	require.NoError(t, c.Release(uid))
	require.NoError(t, c.Release(uid))
	testkit.RequireCode(t, status.FailedPrecondition, c.Release(uid))
	assert.Equal(t, "x", read(pinned, nil), "a surplus release takes nobody's reference")
	testkit.RequireCode(t, status.NotFound, c.Release(uid))
}

func TestAHolderKeepsItsEntriesAndItsCacheUntilItCloses(t *testing.T) {
	c := testkit.Must(NewCache(0, nil))
	holder := testkit.Must(c.MakePerStepRefHolder())
	holder.Add(pin(t, c, "a", "1"))
	holder.Add(pin(t, c, "b", "2"))
	pin(t, c, "manual", "3").KeepManually()
	pinned := pin(t, c, "pinned", "4")
	c.Unref()
	assert.Len(t, present(c, "a", "b", "manual", "pinned"), 4)

	holder.Close()
	holder.Close()
	assert.Equal(t, []string{"pinned"}, present(c, "a", "b", "manual", "pinned"))
	testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(c.CompileIfKeyAbsent(t.Context(), Key{}, mustNotCompile)))
	assert.Equal(t, "4", read(pinned, nil))
	assert.Zero(t, c.Stats().MarkedEntries)
}

func TestMarkingTwiceDoesNothing(t *testing.T) {
	c := newCache(t, 100)
	ref := pin(t, c, "k", "12345")
	require.NoError(t, c.MarkEntryForEviction(ref.UID()))
	marked := c.Stats()
	assert.EqualValues(t, 5, marked.MarkedBytes)
	require.NoError(t, c.MarkEntryForEviction(ref.UID()))
	require.NoError(t, c.MarkEntryForEviction(ref.UID()+1), "an unknown uid")
	assert.Equal(t, marked, c.Stats())
	assert.Equal(t, "12345", read(ref, nil))
	assert.Empty(t, present(c, "k"))
}

func TestTheLeastRecentlyUsedGoAndALookupIsNotUse(t *testing.T) {
	c := newCache(t, 3)
	put(t, c, "a", "1")
	put(t, c, "b", "2")
	put(t, c, "c", "3")
	put(t, c, "a")
	read(c.Lookup("b:0"))
	put(t, c, "d", "4")
	assert.Equal(t, []string{"a", "c", "d"}, present(c, "a", "b", "c", "d"))
	put(t, c, "huge", "too large")
	assert.Equal(t, []string{"huge"}, present(c, "a", "c", "d", "huge"))
}

func TestAMarkedEntryIsOutsideTheBudgetAndIsRevived(t *testing.T) {
	c := newCache(t, 4)
	pinned := pin(t, c, "old", "123")
	put(t, c, "new", "456")
	put(t, c, "small", "7")
	assert.Len(t, present(c, "old", "new", "small"), 3)

	assert.Equal(t, "123", read(c.CompileIfKeyAbsent(t.Context(), Key{Prefix: "old"}, mustNotCompile)))
	pinned.Release()
	assert.Equal(t, []string{"old", "small"}, present(c, "old", "new", "small"))
}

func TestAnEvictedEntryNoLongerMatchesBySession(t *testing.T) {
	c := newCache(t, 0)
	read(c.CompileIfKeyAbsent(t.Context(), constKey("p", "s", "f", new(int)), compiler("first")))
	put(t, c, "newer", "x")
	assert.Equal(t, "second", read(c.CompileIfKeyAbsent(t.Context(), constKey("p", "s", "f", new(int)), compiler("second"))))
}

func TestProgramsAreUnloadedWithNoLockHeld(t *testing.T) {
	c, entriesSeen := newCache(t, 0), -1
	testkit.Must(c.CompileIfKeyAbsent(t.Context(), Key{Prefix: "k"}, func(k *Compilation) error {
		return k.Add(Main, watchedProgram([]byte("x"), func() { entriesSeen = c.Stats().Entries }))
	})).Release()
	put(t, c, "newer", "y")
	assert.Equal(t, 1, entriesSeen)
}

// The model is a list of unmarked keys, the most recent last, and a list of references.
func TestEvictionAgreesWithAModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		budget := rapid.IntRange(0, 12).Draw(t, "budget")
		c := testkit.Must(NewCache(int64(budget), nil))
		var loaded atomic.Int64
		var unmarked, refKeys []int // a key is also its size
		var refs []*Ref
		isLive := func(key int) bool { return slices.Contains(unmarked, key) || slices.Contains(refKeys, key) }
		unmark := func(key int) { unmarked = slices.DeleteFunc(unmarked, func(k int) bool { return k == key }) }
		anyRef := func(t *rapid.T) int {
			if len(refs) == 0 {
				t.Skip()
			}
			return rapid.IntRange(0, len(refs)-1).Draw(t, "reference")
		}
		t.Repeat(map[string]func(*rapid.T){
			"compile": func(t *rapid.T) {
				key, compiled := rapid.IntRange(0, 6).Draw(t, "key"), false
				ref := testkit.Must(c.CompileIfKeyAbsent(t.Context(), Key{Prefix: fmt.Sprint(key)}, func(k *Compilation) error {
					compiled = true
					loaded.Add(1)
					return k.Add(Main, watchedProgram(make([]byte, key), func() { loaded.Add(-1) }))
				}))
				require.Equal(t, !isLive(key), compiled)
				unmark(key)
				unmarked, refs, refKeys = append(unmarked, key), append(refs, ref), append(refKeys, key)
				for len(unmarked) > 1 && sum(unmarked) > budget {
					unmarked = unmarked[1:]
				}
			},
			"release": func(t *rapid.T) {
				i := anyRef(t)
				refs[i].Release()
				refs, refKeys = slices.Delete(refs, i, i+1), slices.Delete(refKeys, i, i+1)
			},
			"mark": func(t *rapid.T) {
				i := anyRef(t)
				require.NoError(t, c.MarkEntryForEviction(refs[i].UID()))
				unmark(refKeys[i])
			},
			"": func(t *rapid.T) {
				for key := range 7 {
					require.Equal(t, isLive(key), len(present(c, fmt.Sprint(key))) == 1, "key %d", key)
				}
				stats := c.Stats()
				require.EqualValues(t, sum(unmarked), stats.Bytes)
				require.EqualValues(t, loaded.Load(), stats.Entries+stats.MarkedEntries)
			},
		})
		c.Unref()
		for _, ref := range refs {
			ref.Release()
		}
		require.Zero(t, loaded.Load())
		require.Zero(t, c.Stats().MarkedBytes)
	})
}

func sum(numbers []int) (total int) {
	for _, n := range numbers {
		total += n
	}
	return total
}
