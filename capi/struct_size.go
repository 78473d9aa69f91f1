package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	_ "embed"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unsafe"
)

// A struct that leads with struct_size grows between versions, so the host's may
// be shorter or longer than ours. These helpers take the address of the caller's
// pointer, and point it at a copy of full length if the host's is shorter. Like
// those in arguments.go, they work only inside guard or attempt.

const (
	// maxStructBytes tells an uninitialised struct_size from a later version's.
	maxStructBytes = 4096
	sizeFieldBytes = unsafe.Sizeof(C.size_t(0))
)

//go:embed abi.txt
var releasedInterface string

// sizedInput checks *p and returns it. The host may have only the first fields, and
// the rest read as zero. A struct from a later version passes if it sets no field
// that this one lacks.
func sizedInput[T any](p **T, name string) *T {
	host, ours := sizedBytes(*p, name), int(unsafe.Sizeof(**p))
	if len(host) < ours {
		*p = new(T)
		copy(bytesOf(*p), host)
	} else if slices.ContainsFunc(host[ours:], func(b byte) bool { return b != 0 }) {
		refuse("%s sets fields that podlink %s does not have", name, C.PODLINK_VERSION)
	}
	return *p
}

// optionsInput is sizedInput where NULL stands for the defaults.
func optionsInput[T any](p *T, name string) *T {
	if p == nil {
		return new(T)
	}
	return sizedInput(&p, name)
}

// sizedOutput checks and zeroes *p. The host gets the fields that it has once
// deliver has run: defer sizedOutput(&out, "result")(). It must have all those of
// the first release, or it could miss an owner to release or the end of a stream.
func sizedOutput[T any](p **T, name string) (deliver func()) {
	host := sizedBytes(*p, name)[sizeFieldBytes:]
	size := sizeFieldBytes + uintptr(len(host))
	if size < unsafe.Sizeof(**p) && size < leastSize(reflect.TypeFor[T]()) {
		refuse("%s has struct_size %d, but a result needs all its fields, which take %d bytes", name, size, unsafe.Sizeof(**p))
	}
	clear(host)
	if size >= unsafe.Sizeof(**p) {
		return deliverNothing
	}
	full := new(T)
	*p = full
	return func() { copy(host, bytesOf(full)[sizeFieldBytes:]) }
}

func deliverNothing() {}

// sizedBytes returns the host's whole struct.
func sizedBytes[T any](p *T, name string) []byte {
	size := uintptr(*(*C.size_t)(unsafe.Pointer(required(p, name))))
	if size <= sizeFieldBytes || size > maxStructBytes {
		refuse("%s has struct_size %d, but the struct has %d bytes; start from PODLINK_INIT, or give the size of the fields that you declare", name, size, unsafe.Sizeof(*p))
	}
	if size < unsafe.Sizeof(*p) {
		checkEnd(reflect.TypeFor[T](), size, name)
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), size)
}

// checkEnd refuses a struct that ends inside a field, or between a pointer and its length.
func checkEnd(t reflect.Type, size uintptr, name string) {
	var last reflect.StructField
	for i := range t.NumField() {
		switch field := t.Field(i); {
		case field.Name == "_": // padding
		case field.Offset+field.Type.Size() <= size:
			last = field
		case field.Offset < size:
			refuse("%s has struct_size %d, which ends inside its field %s", name, size, field.Name)
		case isPointer(last.Type) && isLength(field.Name):
			refuse("%s has struct_size %d, which takes in %s but not %s", name, size, last.Name, field.Name)
		default:
			return
		}
	}
}

func isPointer(t reflect.Type) bool {
	return t.Kind() == reflect.Pointer || t.Kind() == reflect.UnsafePointer
}

func isLength(field string) bool {
	return field == "size" || strings.HasSuffix(field, "_bytes") || strings.HasSuffix(field, "_count")
}

// leastSizes gives each struct's size in its first release.
var leastSizes = sync.OnceValue(func() map[string]uintptr {
	sizes := map[string]uintptr{}
	for line := range strings.Lines(releasedInterface) {
		if fact, ok := strings.CutPrefix(strings.TrimSpace(line), "least "); ok {
			name, digits, _ := strings.Cut(fact, ": ")
			if size, err := strconv.Atoi(digits); err == nil {
				sizes["_Ctype_struct_"+name] = uintptr(size)
			}
		}
	}
	return sizes
})

// leastSize is the present size for a struct that has not been released.
func leastSize(t reflect.Type) uintptr { return cmp.Or(leastSizes()[t.Name()], t.Size()) }
