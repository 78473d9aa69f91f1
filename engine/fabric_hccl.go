package engine

import (
	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/status"
)

func (o Options) newHCCLFabric(stream.Config) (fabric.Fabric, error) {
	return nil, status.Errorf(status.Unimplemented, "this build has no hccl fabric")
}
