package stream

import (
	"cmp"
	"strings"

	"podlink/engine/status"
)

// secretWith returns the key of the proofs. A secret that came from a file often has a newline on one
// side only, so white space around it does not count, unless the peer is of a release where it does.
func (c Config) secretWith(peer greeting) string {
	if !peer.trimsSecret {
		return c.Secret
	}
	const byteOrderMark, whiteSpace = "\uFEFF", " \t\n\v\f\r"
	return cmp.Or(strings.Trim(strings.TrimPrefix(c.Secret, byteOrderMark), whiteSpace), c.Secret)
}

func (c Config) wrongProof(peer greeting) error {
	if c.Secret == "" {
		return status.Errorf(status.Unavailable, "the handshake was changed on the way")
	}
	return explainSecrets(peer, status.Errorf(status.Unauthenticated, "the two nodes have different secrets"))
}

// explainSecrets adds the likely cause to the refusal of a proof.
func explainSecrets(peer greeting, err error) error {
	if peer.trimsSecret || status.CodeOf(err) != status.Unauthenticated {
		return err
	}
	return status.Errorf(status.Unauthenticated, "%w; one is of an older release, where a newline or other white space around the secret counts", err)
}
