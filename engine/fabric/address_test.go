package fabric_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/status"
)

var typedAddresses = map[string]string{
	"127.0.0.1:7000":           "127.0.0.1:7000",
	"  localhost : 07000\r\n":  "localhost:7000",
	"TCP://Worker-3.Lab:80/":   "worker-3.lab:80",
	"[0:0::1]:7000":            "[::1]:7000",
	"[::ffff:127.0.0.1]:0":     "127.0.0.1:0",
	"tcp://[fe80::1%eth0]:123": "[fe80::1%eth0]:123",
}

var refusedAddresses = map[string]string{
	"":                 "host:port",
	"localhost":        "host:port",
	"::1:7000":         "brackets",
	":7000":            "host is missing",
	"localhost:http":   "0 to 65535",
	"localhost:65536":  "0 to 65535",
	"localhost:-1":     "0 to 65535",
	"grpc://host:7000": "tcp://",
	"two words:7000":   "neither",
	"127.0.0.256:7000": "neither",
	"a\nb:7000":        "neither",
}

func TestParseAddress(t *testing.T) {
	for typed, want := range typedAddresses {
		got, err := fabric.ParseAddress(typed)
		assert.NoError(t, err, "%q", typed)
		assert.Equal(t, want, got, "%q", typed)
	}
	for typed, why := range refusedAddresses {
		_, err := fabric.ParseAddress(typed)
		assert.Equal(t, status.InvalidArgument, status.CodeOf(err), "%q", typed)
		assert.ErrorContains(t, err, why, "%q", typed)
	}
}

func FuzzParseAddress(f *testing.F) {
	for _, seeds := range []map[string]string{typedAddresses, refusedAddresses} {
		for typed := range seeds {
			f.Add(typed)
		}
	}
	f.Fuzz(func(t *testing.T, typed string) {
		parsed, err := fabric.ParseAddress(typed)
		if err != nil {
			require.NotContains(t, err.Error(), "\n")
			return
		}
		again, err := fabric.ParseAddress(parsed)
		require.NoError(t, err)
		require.Equal(t, parsed, again)
	})
}
