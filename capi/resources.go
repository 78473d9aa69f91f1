package main

/*
#include "bridge.h"
#include "podlink/pod_state.h"

static inline PodlinkCode callCreate(PodlinkCreateResourceCallback callback, uintptr_t user_data, PodlinkResource *made, PodlinkError *error) {
  PodlinkCode code;
  CALL_HOST(code = callback((void *)user_data, made, error));
  return code;
}
*/
import "C"

import "podlink/engine/pod"

var (
	// Caches and pod states are resources too, so that a manager can hold them.
	resources    = newHandles("resource", pod.Resource.Unref)
	resourceMgrs = newHandles("resource manager", (*pod.ResourceMgr).Close)
)

// hostResource is one of the host's own objects.
type hostResource struct {
	pod.Resource
	object C.uintptr_t
}

func resourceAs[T pod.Resource](handle C.PodlinkResource, kind string) T {
	r, ok := resources.get(handle).(T)
	if !ok {
		refuse("resource %#x is not a %s", handle, kind)
	}
	return r
}

func resourceName(container, kind, name *C.char) pod.ResourceName {
	return pod.ResourceName{Container: C.GoString(container), Type: text(kind, "type"), Name: text(name, "name")}
}

//export goPodlinkResourceCreate
func goPodlinkResourceCreate(object C.uintptr_t, destroy C.PodlinkDestroyCallback, out *C.PodlinkResource, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "resource")
		*out = resources.add(hostResource{pod.NewResource(func() { callWithContext(destroy, object) }), object})
		return nil
	})
}

//export goPodlinkResourceObject
func goPodlinkResourceObject(resource C.PodlinkResource, out *C.uintptr_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "object")
		*out = resourceAs[hostResource](resource, "host's own object").object
		return nil
	})
}

//export goPodlinkResourceRef
func goPodlinkResourceRef(resource C.PodlinkResource, out *C.PodlinkResource, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "another")
		r := resources.get(resource)
		if !r.Ref() {
			resources.refuse(resource)
		}
		*out = resources.add(r)
		return nil
	})
}

//export goPodlinkResourceMgrCreate
func goPodlinkResourceMgrCreate(container *C.char, out *C.PodlinkResourceMgr, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "manager")
		*out = resourceMgrs.add(pod.NewResourceMgr(C.GoString(container)))
		return nil
	})
}

//export goResourceMgrCreate
func goResourceMgrCreate(manager C.PodlinkResourceMgr, container, kind, name *C.char, resource C.PodlinkResource, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return resourceMgrs.get(manager).Create(resourceName(container, kind, name), resources.take(resource))
	})
}

//export goPodlinkResourceMgrReplace
func goPodlinkResourceMgrReplace(manager C.PodlinkResourceMgr, container, kind, name *C.char, resource C.PodlinkResource, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		return resourceMgrs.get(manager).Replace(resourceName(container, kind, name), resources.take(resource))
	})
}

//export goResourceMgrLookup
func goResourceMgrLookup(manager C.PodlinkResourceMgr, container, kind, name *C.char, out *C.PodlinkResource, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "resource")
		r, err := resourceMgrs.get(manager).Lookup(resourceName(container, kind, name))
		if err == nil {
			*out = resources.add(r)
		}
		return err
	})
}

//export goResourceMgrDelete
func goResourceMgrDelete(manager C.PodlinkResourceMgr, container, kind, name *C.char, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error { return resourceMgrs.get(manager).Delete(resourceName(container, kind, name)) })
}

//export goPodlinkResourceMgrLookupOrCreate
func goPodlinkResourceMgrLookupOrCreate(manager C.PodlinkResourceMgr, container, kind, name *C.char,
	create C.PodlinkCreateResourceCallback, userData C.uintptr_t,
	timeout C.int64_t, cancel C.PodlinkCancellation, out *C.PodlinkResource, e *C.PodlinkError,
) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "resource")
		required((*[0]byte)(create), "create")
		ctx, stop := callContext(timeout, cancel)
		defer stop()
		r, err := resourceMgrs.get(manager).LookupOrCreate(ctx, resourceName(container, kind, name), func() (pod.Resource, error) {
			var made C.PodlinkResource
			if err := callHost(func(e *C.PodlinkError) C.PodlinkCode { return C.callCreate(create, userData, &made, e) }); err != nil {
				return nil, err
			}
			return resources.take(made), nil
		})
		if err == nil {
			*out = resources.add(r)
		}
		return err
	})
}

//export goPodlinkResourceMgrCleanup
func goPodlinkResourceMgrCleanup(manager C.PodlinkResourceMgr, container *C.char, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		resourceMgrs.get(manager).Cleanup(C.GoString(container))
		return nil
	})
}

//export goPodlinkResourceMgrClear
func goPodlinkResourceMgrClear(manager C.PodlinkResourceMgr, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		resourceMgrs.get(manager).Clear()
		return nil
	})
}
