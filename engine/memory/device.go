package memory

// DeviceAddress is a place in a device's memory. It is not a pointer of this process.
type DeviceAddress uint64

// DeviceSpan is Count runs of Size bytes. Each starts Stride bytes after the one before.
type DeviceSpan struct {
	Address             DeviceAddress
	Size, Count, Stride int
}

// Device is an accelerator. Its methods may be called from any goroutine.
//
// A copy cannot be called off. Its done function runs once, on any goroutine, when the
// device has let go of the memory on both sides and of the list. done does not block.
type Device interface {
	// String names the device, such as "cuda:0".
	String() string
	// AllocStaging returns host memory that suits the device's copies.
	AllocStaging(size int) (Buffer, error)
	// Upload starts to scatter from over the spans, which together are as long.
	Upload(to []DeviceSpan, from []byte, done func(error))
	// Download starts to gather the spans into to, which is as long as they are together.
	Download(to []byte, from []DeviceSpan, done func(error))
}
