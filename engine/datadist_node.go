package engine

import (
	"cmp"

	"podlink/engine/fabric/auto"
	"podlink/engine/link"
	"podlink/engine/status"
	"podlink/hccl"
)

// The variables that set up a program which is not to be edited.
const (
	fabricVariable   = "PODLINK_FABRIC"
	insecureVariable = "PODLINK_INSECURE"
)

// NewDataDistNode is NewNode for a program that was written for Ascend devices, and
// may run without them.
//
// The fabric defaults to $PODLINK_FABRIC; else to hccl if the vendor's library is
// named or loads; else to auto. PODLINK_INSECURE=1 sets Insecure. On fabrics other
// than hccl, addresses go through a link.DeviceHosts, whose table is deviceHosts or
// else $PODLINK_DEVICE_HOSTS.
func NewDataDistNode(options Options, deviceHosts string) (*Node, error) {
	hosts, err := link.ParseDeviceHosts(cmp.Or(deviceHosts, Getenv(link.DeviceHostsVariable)))
	if err != nil {
		return nil, status.Annotate(err, "open node")
	}
	options.Insecure = options.Insecure || Getenv(insecureVariable) == "1"
	if options.Fabric = cmp.Or(options.Fabric, Getenv(fabricVariable)); options.Fabric == "" {
		options.Fabric = options.fabricThatIsThere()
	}
	if options.Fabric == hccl.Name {
		return NewNode(options)
	}
	listen := options.Listen
	options.Listen = ""
	n, err := NewNode(options)
	if err != nil {
		return nil, err
	}
	n.Links().SetDeviceHosts(hosts)
	if listen != "" {
		if err := n.hub.Listen(listen); err != nil {
			n.Close()
			return nil, status.Annotate(err, "open node")
		}
	}
	return n, nil
}

// fabricThatIsThere keeps to a library that is named, so that a wrong name is an error.
func (o Options) fabricThatIsThere() string {
	if cmp.Or(o.HCCLLibrary, Getenv(hccl.LibraryVariable)) != "" {
		return hccl.Name
	}
	err := hccl.New(hccl.Config{}).Load()
	if err == nil {
		return hccl.Name
	}
	if o.Log != nil {
		o.Log.Info("using auto, not hccl", "reason", err)
	}
	return auto.Name
}
