package pod

import "podlink/engine/status"

// StateName is where a manager keeps the pod state.
var StateName = ResourceName{Type: "TpuPodState", Name: "tpu_pod_state"}

// State is the Resource that keeps a cache's service running.
type State struct{ counted }

// NewState takes service over, which may be nil. The last Unref closes it, and
// gives port back unless that is negative.
func (a *Standalone) NewState(port int, service *CacheService) *State {
	return &State{counted{destroy: func() {
		if service != nil {
			service.Close()
		}
		a.giveBack(port)
	}}}
}

// DebugString returns a fixed description.
func (*State) DebugString() string { return "Pod state, which keeps a compilation cache served" }

var errNoManager = status.Errorf(status.Internal, "there is no resource manager")

// ConstructTpuPodState serves cache, makes that the manager's pod state in one
// step, and returns the host configuration. A failure leaves the earlier state in
// place, and no port bound. References to the earlier state keep its service running.
func (a *Standalone) ConstructTpuPodState(m *ResourceMgr, devicesPerHost []int32, cache *Cache) (hostConfig []byte, err error) {
	defer func() { err = status.Annotate(err, "construct the pod state") }()
	service, err := a.NewCacheService(cache)
	if err != nil {
		return nil, err
	}
	state := a.NewState(-1, service) // the service closes its own port
	defer state.Unref()
	config := HostConfig{DevicesPerHost: devicesPerHost}
	if config.ServerAddress, err = service.Start(); err != nil {
		return nil, err
	}
	if hostConfig, err = config.encode(); err != nil {
		return nil, err
	}
	if m == nil {
		return nil, errNoManager
	}
	state.Ref()
	if err := m.Replace(StateName, state); err != nil {
		return nil, err
	}
	return hostConfig, nil
}

// GetTPUPodState returns a reference that the caller drops.
func GetTPUPodState(m *ResourceMgr) (*State, error) {
	if m == nil {
		return nil, status.Annotate(errNoManager, "get the pod state")
	}
	if r, err := m.Lookup(StateName); err == nil {
		if state, ok := r.(*State); ok {
			return state, nil
		}
		r.Unref()
	}
	return nil, status.Errorf(status.FailedPrecondition, "get the pod state: the resource manager has none; construct it first")
}

// HasTPUPodState keeps no reference. A nil manager has no pod state.
func HasTPUPodState(m *ResourceMgr) bool {
	state, err := GetTPUPodState(m)
	if err == nil {
		state.Unref()
	}
	return err == nil
}
