package engine

import (
	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/status"
	"podlink/hccl"
)

// The values of Options.HCCLProtocol.
const (
	hcclDataDist = "datadist"
	hcclPodlink  = "podlink"
)

// newHCCLFabric loads the vendor's library, so that a node that cannot work does not open.
func (o Options) newHCCLFabric(protocol stream.Config) (fabric.Fabric, error) {
	native := o.HCCLProtocol == hcclPodlink
	switch {
	case !native && o.HCCLProtocol != "" && o.HCCLProtocol != hcclDataDist:
		return nil, status.Errorf(status.InvalidArgument, "unknown HCCL protocol %q: use %q or %q", o.HCCLProtocol, hcclDataDist, hcclPodlink)
	case o.usesTLS():
		return nil, status.Errorf(status.InvalidArgument, "the hccl fabric has no TLS; use a secret and the HCCL protocol %q", hcclPodlink)
	case !native && (o.Checksums || (o.Secret != "" && !o.Insecure)):
		return nil, status.Errorf(status.InvalidArgument,
			"LLM-DataDist's messages have no secret and no checksums; leave those out, or set the HCCL protocol to %q", hcclPodlink)
	}
	f := hccl.New(hccl.Config{Library: o.HCCLLibrary, Native: native, Config: protocol, Insecure: o.Insecure})
	return f, f.Load()
}

// HCCLStats describes the node's calls of the vendor's library. It is nil on other fabrics.
func (n *Node) HCCLStats() map[string]hccl.CallStats {
	if f, ok := n.Links().Fabric().(*hccl.Fabric); ok {
		return f.Stats()
	}
	return nil
}
