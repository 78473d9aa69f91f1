package master

import (
	"context"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"podlink/engine/internal/syncx"
	"podlink/engine/status"
)

// HostDevices is the list of an executor that has no workers.
func HostDevices() Devices {
	return Devices{Local: []Device{{Name: "/job:localhost/replica:0/task:0/device:CPU:0", Type: "CPU"}}}
}

// ListDevices implements Master.
func (m *Manager) ListDevices(ctx context.Context, handle string) (Devices, error) {
	if handle != "" {
		m.mu.RLock()
		defer m.mu.RUnlock()
		s, err := m.find(handle, status.InvalidArgument)
		if err != nil {
			return Devices{}, err
		}
		return Devices{slices.Clone(s.devices.Local), slices.Clone(s.devices.Remote)}, nil
	}
	if err := m.enter(); err != nil {
		return Devices{}, err
	}
	defer m.leave()
	ctx, stop := syncx.Join(ctx, m.ctx)
	defer stop()
	devices, err := m.executor.ListDevices(ctx, nil, nil)
	return devices, m.explainShutdown(err)
}

func (m *Manager) sessionDevices(ctx context.Context, request CreateSessionRequest) (Devices, error) {
	filters, err := parseFilters(request.DeviceFilters)
	if err != nil {
		return Devices{}, err
	}
	all, err := m.executor.ListDevices(ctx, request.DeviceFilters, request.Cluster)
	if err != nil {
		return Devices{}, err
	}
	allowed := slices.DeleteFunc(slices.Clone(all.Remote), func(d Device) bool {
		name, ok := parseDeviceName(d.Name)
		return len(filters) > 0 && (!ok || !slices.ContainsFunc(filters, name.matches))
	})
	if len(request.Cluster) > 0 {
		return Devices{slices.Clone(all.Local), allowed}, nil
	}
	return Devices{Local: slices.Concat(all.Local, allowed)}, nil
}

// deviceName has the fields below. An empty one matches anything.
type deviceName [5]string

const (
	jobField = iota
	replicaField
	taskField
	typeField
	indexField
)

const maxDeviceNameBytes = 1024

func (name deviceName) matches(filter deviceName) bool {
	for i := range name {
		if name[i] != "" && filter[i] != "" && name[i] != filter[i] {
			return false
		}
	}
	return true
}

func parseFilters(texts []string) ([]deviceName, error) {
	var filters []deviceName
	for _, text := range texts {
		filter, ok := parseDeviceName(text)
		if !ok {
			return nil, status.Errorf(status.InvalidArgument,
				`device filter %.300q is malformed; write parts of "/job:NAME/replica:N/task:N/device:TYPE:N"`, text)
		}
		filters = append(filters, filter)
	}
	return filters, nil
}

var identifier = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z]\w*$`) })

// parseDeviceName also takes "*" for a field, and the old forms "/cpu:0" and "/gpu:0".
func parseDeviceName(text string) (name deviceName, ok bool) {
	if text == "" || text == "/" {
		return name, true
	}
	text, ok = strings.CutPrefix(text, "/")
	if !ok || len(text) > maxDeviceNameBytes {
		return name, false
	}
	for part := range strings.SplitSeq(text, "/") {
		switch key, value, _ := strings.Cut(part, ":"); key {
		case "job":
			ok = name.setWord(jobField, value)
		case "replica":
			ok = name.setNumber(replicaField, value)
		case "task":
			ok = name.setNumber(taskField, value)
		case "device":
			kind, index, indexed := strings.Cut(value, ":")
			ok = name.setWord(typeField, kind) && (!indexed || name.setNumber(indexField, index))
		case "cpu", "CPU", "gpu", "GPU":
			ok = name.setWord(typeField, strings.ToUpper(key)) && name.setNumber(indexField, value)
		default:
			ok = false
		}
		if !ok {
			break
		}
	}
	return name, ok
}

func (name *deviceName) setWord(field int, value string) bool {
	if value != "*" {
		name[field] = value
	}
	return value == "*" || identifier().MatchString(value)
}

func (name *deviceName) setNumber(field int, value string) bool {
	number, err := strconv.ParseUint(value, 10, 31)
	if err == nil {
		name[field] = strconv.FormatUint(number, 10)
	}
	return value == "*" || err == nil
}
