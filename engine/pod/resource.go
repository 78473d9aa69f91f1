package pod

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"podlink/engine/internal/syncx"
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
	creating  map[ResourceName]bool     // by LookupOrCreate
	changed   syncx.Cond
}

// NewResourceMgr returns an empty manager. defaultContainer may be empty.
func NewResourceMgr(defaultContainer string) *ResourceMgr {
	return &ResourceMgr{
		defaultContainer: cmp.Or(defaultContainer, DefaultContainer),
		resources:        map[ResourceName]Resource{},
		creating:         map[ResourceName]bool{},
	}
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
		m.changed.Broadcast()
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

// LookupOrCreate returns a new reference to the resource, which it first makes if
// there is none. create runs with no lock held, and gives the manager a reference.
// Other callers of the name wait for it, and if it fails the next one tries.
func (m *ResourceMgr) LookupOrCreate(ctx context.Context, name ResourceName, create func() (Resource, error)) (Resource, error) {
	name = m.resolve(name)
	if found, err := m.awaitTurn(ctx, name); found != nil || err != nil {
		return found, err
	}
	defer m.endTurn(name)
	made, err := create()
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	if m.resources != nil && m.resources[name] == nil { // or a Create came first
		m.resources[name], made = made, nil
	}
	found, err := m.referenceLocked(name)
	m.mu.Unlock()
	if made != nil {
		made.Unref()
	}
	return found, err
}

// referenceLocked returns a new reference, or nil if the name is free.
func (m *ResourceMgr) referenceLocked(name ResourceName) (Resource, error) {
	r := m.resources[name]
	switch {
	case m.resources == nil:
		return nil, name.errorf(status.FailedPrecondition, "create", "the resource manager is closed")
	case r != nil && !r.Ref():
		return nil, name.errorf(status.FailedPrecondition, "look up", "its last reference has gone")
	}
	return r, nil
}

// awaitTurn returns neither a resource nor an error if the caller is to create it.
func (m *ResourceMgr) awaitTurn(ctx context.Context, name ResourceName) (Resource, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for {
		if found, err := m.referenceLocked(name); found != nil || err != nil {
			return found, err
		}
		if !m.creating[name] {
			m.creating[name] = true
			return nil, nil
		}
		if ctx.Err() != nil {
			err := status.FromContext(ctx)
			return nil, name.errorf(status.CodeOf(err), "wait for", err.Error())
		}
		m.changed.Wait(ctx, &m.mu)
	}
}

func (m *ResourceMgr) endTurn(name ResourceName) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.creating, name)
	m.changed.Broadcast()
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

// Cleanup drops the manager's references in one container, which need not exist.
func (m *ResourceMgr) Cleanup(container string) {
	container = cmp.Or(container, m.defaultContainer)
	m.drop(func(name ResourceName) bool { return name.Container == container })
}

// Clear is Cleanup for every container.
func (m *ResourceMgr) Clear() { m.drop(func(ResourceName) bool { return true }) }

func (m *ResourceMgr) drop(matches func(ResourceName) bool) {
	var dropped []Resource
	m.mu.Lock()
	for name, r := range m.resources {
		if matches(name) {
			dropped = append(dropped, r)
			delete(m.resources, name)
		}
	}
	m.mu.Unlock()
	for _, r := range dropped {
		r.Unref()
	}
}

// Close drops all the manager's references, and refuses new ones.
func (m *ResourceMgr) Close() {
	m.mu.Lock()
	resources := m.resources
	m.resources = nil
	m.changed.Broadcast()
	m.mu.Unlock()
	for _, r := range resources {
		r.Unref()
	}
}
