package pod

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"podlink/engine/status"
)

// MaxKeyBytes limits each part of a key.
const MaxKeyBytes = 1 << 20

// Key names a compilation. Its strings may hold any bytes.
//
// Without guaranteed constants only Prefix counts. With them a key matches the
// entry that has its Prefix and SessionHandle, or else the one that has its
// Prefix and fingerprint.
type Key struct {
	Prefix             string
	HasGuaranteedConst bool
	SessionHandle      string
	// Fingerprint is called at most once, with no lock held, and only if the
	// session handle does not match.
	Fingerprint func() (string, error)
	// DebugString, if set, stands for the key in errors.
	DebugString string
}

// String names the key, quoted and cut short, for errors.
func (k Key) String() string { return fmt.Sprintf("%.200q", cmp.Or(k.DebugString, k.Prefix)) }

func (k Key) check() error {
	if k.HasGuaranteedConst && k.Fingerprint == nil {
		return status.Errorf(status.InvalidArgument, "a key with guaranteed constants needs a fingerprint function")
	}
	return cmp.Or(checkKeyPart("key", k.Prefix), checkKeyPart("session handle", k.SessionHandle))
}

func checkKeyPart(what, part string) error {
	if len(part) > MaxKeyBytes {
		return status.Errorf(status.InvalidArgument, "the %s has %d bytes, but the limit is %d; use a hash of it", what, len(part), MaxKeyBytes)
	}
	return nil
}

// identity is a key whose fingerprint is known.
type identity struct {
	prefix, sessionHandle, fingerprint string
	hasConstants                       bool
}

// name is the key as text, and differs for any two identities. The usual forms
// have at most two bars, so a key whose own bars would be ambiguous starts with three.
func (id identity) name() string {
	switch {
	case !id.hasConstants && strings.Count(id.prefix, "|") < 2:
		return id.prefix
	case !id.hasConstants:
		return "||||" + id.prefix
	case !strings.Contains(id.prefix+id.sessionHandle+id.fingerprint, "|"):
		return id.prefix + "|" + id.sessionHandle + "|" + id.fingerprint
	default:
		return fmt.Sprintf("|||%d,%d|%s|%s|%s", len(id.prefix), len(id.sessionHandle), id.prefix, id.sessionHandle, id.fingerprint)
	}
}

// alias is a prefix with either a session handle or a fingerprint.
type alias struct {
	prefix, value string
	isFingerprint bool
}

func (id identity) bySessionHandle() alias { return alias{id.prefix, id.sessionHandle, false} }
func (id identity) byFingerprint() alias   { return alias{id.prefix, id.fingerprint, true} }

func protoKey(name string, core int) string { return name + ":" + strconv.Itoa(core) }

func splitProtoKey(key string) (name string, core int, ok bool) {
	colon := strings.LastIndexByte(key, ':')
	core, err := strconv.Atoi(key[colon+1:])
	if colon < 0 || err != nil || strconv.Itoa(core) != key[colon+1:] {
		return "", 0, false
	}
	return key[:colon], core, true
}
