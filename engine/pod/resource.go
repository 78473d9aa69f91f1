package pod

import (
	"cmp"
	"sync"
	"sync/atomic"

	"podlink/engine/status"
)

// DefaultContainer is the container of a manager that was given no other.
const DefaultContainer = "localhost"

// Resource is a reference-counted object. It is born with one reference.
type Resource interface {
	// Ref adds a reference, and reports false if the last one had already gone.
	Ref() bool
	// Unref drops a reference. The last one ends the object, on the caller's goroutine.
	Unref()
}

// NewResource returns a resource whose last Unref calls destroy.
func NewResource(destroy func()) Resource { return &counted{destroy: destroy} }

type counted struct {
	extra   atomic.Int64 // references beyond the first; -1 once there is none
	destroy func()
}

func (c *counted) Ref() bool {
	for extra := c.extra.Load(); extra >= 0; extra = c.extra.Load() {
		if c.extra.CompareAndSwap(extra, extra+1) {
			return true
		}
	}
	return false
}

func (c *counted) Unref() {
	if c.extra.Add(-1) == -1 {
		c.destroy()
	}
}

// ResourceName places a resource. An empty Container is the manager's default.
type ResourceName struct{ Container, Type, Name string }

func (n ResourceName) errorf(code status.Code, operation, problem string) error {
	return status.Errorf(code, "%s resource %q of type %q in container %q: %s", operation, n.Name, n.Type, n.Container, problem)
}

// ResourceMgr keeps one reference to each of its resources. It drops references
// with no lock held, so a resource may use the manager as it ends.
type ResourceMgr struct {
	defaultContainer string

	mu        sync.Mutex
	resources map[ResourceName]Resource // nil once closed
}

// NewResourceMgr returns an empty manager. defaultContainer may be empty.
func NewResourceMgr(defaultContainer string) *ResourceMgr {
	return &ResourceMgr{defaultContainer: cmp.Or(defaultContainer, DefaultContainer), resources: map[ResourceName]Resource{}}
}

func (m *ResourceMgr) resolve(name ResourceName) ResourceName {
	name.Container = cmp.Or(name.Container, m.defaultContainer)
	return name
}

// Create takes over a reference to r, even if it fails because the name is taken.
func (m *ResourceMgr) Create(name ResourceName, r Resource) error { return m.put(name, r, false) }

// Replace is Create, but drops an earlier resource of that name. No reader finds
// the name empty in between.
func (m *ResourceMgr) Replace(name ResourceName, r Resource) error { return m.put(name, r, true) }

func (m *ResourceMgr) put(name ResourceName, r Resource, replace bool) (err error) {
	name = m.resolve(name)
	m.mu.Lock()
	unwanted := m.resources[name]
	switch {
	case m.resources == nil:
		unwanted, err = r, name.errorf(status.FailedPrecondition, "create", "the resource manager is closed")
	case unwanted != nil && !replace:
		unwanted, err = r, name.errorf(status.AlreadyExists, "create", "it exists; delete or replace it")
	default:
		m.resources[name] = r
	}
	m.mu.Unlock()
	if unwanted != nil {
		unwanted.Unref()
	}
	return err
}

// Lookup returns a new reference.
func (m *ResourceMgr) Lookup(name ResourceName) (Resource, error) {
	name = m.resolve(name)
	m.mu.Lock()
	defer m.mu.Unlock()
	if r := m.resources[name]; r != nil && r.Ref() {
		return r, nil
	}
	return nil, name.errorf(status.NotFound, "look up", "there is none")
}

// Delete drops the manager's reference.
func (m *ResourceMgr) Delete(name ResourceName) error {
	name = m.resolve(name)
	m.mu.Lock()
	r := m.resources[name]
	delete(m.resources, name)
	m.mu.Unlock()
	if r == nil {
		return name.errorf(status.NotFound, "delete", "there is none")
	}
	r.Unref()
	return nil
}

// Close drops all the manager's references, and refuses new ones.
func (m *ResourceMgr) Close() {
	m.mu.Lock()
	resources := m.resources
	m.resources = nil
	m.mu.Unlock()
	for _, r := range resources {
		r.Unref()
	}
}
