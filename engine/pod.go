package engine

import (
	"podlink/engine/pod"
	"podlink/engine/rpc"
)

// PodNetwork gives a pod.Standalone the links that a node with these options
// would have. Its servers listen on options.Listen, or else on loopback.
func PodNetwork(options Options) pod.Network {
	return pod.Network{Address: options.Listen, NewHub: func() (*rpc.Hub, error) {
		config, err := options.linkConfig()
		if err != nil {
			return nil, err
		}
		return rpc.NewHub(config), nil
	}}
}
