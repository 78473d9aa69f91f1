package engine_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine"
	"podlink/hccl"
)

func TestWhatADataDistNodeTakesFromTheEnvironment(t *testing.T) {
	if hccl.New(hccl.Config{Library: hccl.DefaultLibrary}).Load() == nil {
		t.Skip("this host has the vendor's library")
	}
	const device = "198.51.100.7" // set aside for documentation, so no host has it
	type variables = map[string]string
	tests := []struct {
		name      string
		variables variables
		options   engine.Options
		hosts     string
		want      string // the fabric and the address, or the error
	}{
		{name: "nothing is set", options: engine.Options{Listen: device + ":0"}, want: "auto 127.51.100.7:"},
		{name: "a library that is named must load", variables: variables{"PODLINK_HCCL_LIBRARY": "absent.so"}, want: `library "absent.so"`},
		{name: "so must one in the options", options: engine.Options{HCCLLibrary: "absent.so"}, want: `library "absent.so"`},
		{name: "a fabric beats a library", variables: variables{"PODLINK_FABRIC": "tcp", "PODLINK_HCCL_LIBRARY": "absent.so"}, want: "tcp "},
		{name: "an option beats its variable", variables: variables{"PODLINK_FABRIC": "tcp"}, options: engine.Options{Fabric: "shm"}, want: "shm "},
		{
			name: "the variable lists a device", variables: variables{"PODLINK_DEVICE_HOSTS": device + "=127.0.0.2"},
			options: engine.Options{Listen: device + ":0"}, want: "auto 127.0.0.2:",
		},
		{name: "a table beats its variable", variables: variables{"PODLINK_DEVICE_HOSTS": "bad"}, hosts: "worse", want: `"worse"`},
		{
			name:      "insecure lets hccl pass over a secret, and go on to its library",
			variables: variables{"PODLINK_INSECURE": "1", "PODLINK_SECRET": "unused", "PODLINK_HCCL_LIBRARY": "absent.so"}, want: `library "absent.so"`,
		},
		{name: "listening beyond loopback is refused", options: engine.Options{Listen: "0.0.0.0:0"}, want: "needs a secret"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			for _, name := range []string{"FABRIC", "HCCL_LIBRARY", "DEVICE_HOSTS", "INSECURE", "SECRET"} {
				t.Setenv("PODLINK_"+name, tt.variables["PODLINK_"+name])
			}
			n, err := engine.NewDataDistNode(tt.options, tt.hosts)
			if err != nil {
				require.ErrorContains(t, err, tt.want)
				return
			}
			defer n.Close()
			assert.Contains(t, n.Stats().Fabric+" "+n.Address(), tt.want)
		})
	}
}
