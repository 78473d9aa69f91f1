package feed

import (
	"bytes"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/tests/fakedevice"
	"podlink/tests/testkit"
)

// markedDevice gives every stream one mark, and counts its uploads.
type markedDevice struct {
	*fakedevice.Device
	mark    *memory.Mark
	uploads atomic.Int64
}

func (d *markedDevice) Mark(memory.DeviceStream) (*memory.Mark, error) { return d.mark, nil }

func (d *markedDevice) Upload(to []memory.DeviceSpan, from []byte, done func(error)) {
	d.uploads.Add(1)
	d.Device.Upload(to, from, done)
}

// uploading is a batch of random bytes, and zeros on a device for it.
type uploading struct {
	t         *testing.T
	device    *markedDevice
	batch     tensor.Batch
	to        []memory.Region
	want, got [][]byte
	lent      atomic.Int64 // tensors that have not been given back
}

func newUploading(t *testing.T, sizes ...int) *uploading {
	u := &uploading{t: t, device: &markedDevice{Device: fakedevice.New(t)}}
	for _, size := range sizes {
		data := testkit.RandomBytes(size)
		u.lent.Add(1)
		u.batch.Tensors = append(u.batch.Tensors, tensor.Tensor{Data: memory.Wrap(data, func() { u.lent.Add(-1) })})
		address, contents := u.device.Alloc(t, size+1)
		u.to = append(u.to, memory.DeviceRegion(u.device, address, size))
		u.want, u.got = append(u.want, append(bytes.Clone(data), 0)), append(u.got, contents)
	}
	return u
}

// start leaves the upload with the only references to the batch.
func (u *uploading) start() *Upload {
	upload, err := StartUpload(u.batch, u.to, 0)
	require.NoError(u.t, err)
	u.t.Cleanup(upload.Close)
	u.batch.Release()
	return upload
}

func (u *uploading) requireArrived(upload *Upload) {
	require.NoError(u.t, upload.Wait(soon(u.t)))
	for i := range u.want {
		require.True(u.t, bytes.Equal(u.want[i], u.got[i]), "tensor %d", i)
	}
	assert.Zero(u.t, u.lent.Load())
}

func TestAnUploadCopiesEveryByteAndNoMore(t *testing.T) {
	for name, sizes := range map[string][]int{
		"no tensors":      {},
		"only empty ones": {0, 0},
		"mixed":           {1, 0, 9<<20 + 3, 7, 4 << 20, 100},
	} {
		t.Run(name, func(t *testing.T) {
			u := newUploading(t, sizes...)
			u.requireArrived(u.start())
		})
	}
}

func TestSmallTensorsShareOneCopy(t *testing.T) {
	u := newUploading(t, testkit.Range(1, 300)...)
	u.requireArrived(u.start())
	assert.EqualValues(t, 1, u.device.uploads.Load())
}

func TestAnUploadWaitsForTheStreamAndKeepsItsTensors(t *testing.T) {
	u := newUploading(t, 1000)
	var reach func(error)
	u.device.mark, reach = memory.NewMark()
	upload := u.start()
	testkit.RequireCode(t, status.DeadlineExceeded, upload.Wait(testkit.Within(t, 20*time.Millisecond)))
	assert.Zero(t, u.device.uploads.Load())
	assert.EqualValues(t, 1, u.lent.Load())
	reach(nil)
	u.requireArrived(upload)
	assert.NoError(t, upload.Wait(testkit.Within(t, 0)), "a poll finds it done")
}

func TestClosingAnUploadDoesNotWaitForTheStream(t *testing.T) {
	u := newUploading(t, 1000)
	u.device.mark, _ = memory.NewMark()
	upload := u.start()
	upload.Close()
	testkit.RequireCode(t, status.Cancelled, upload.Wait(soon(t)), "closed")
	assert.Zero(t, u.device.uploads.Load())
	assert.Zero(t, u.lent.Load())
}

func TestNothingWritesAfterAnUploadIsClosed(t *testing.T) {
	const size = 80 << 20
	u := newUploading(t, size)
	resume := u.device.Stall()
	defer resume()
	upload := u.start()
	testkit.Eventually(t, func() bool { return u.device.Pending() > 0 })
	assert.Less(t, u.device.StagingBytes(), size)
	closed := testkit.Start(func() int {
		upload.Close()
		return u.device.Pending()
	})
	testkit.Eventually(t, func() bool {
		open := upload.gate.Enter()
		if open {
			upload.gate.Leave()
		}
		return !open
	})
	resume()
	assert.Zero(t, testkit.Receive(t, closed), "copies in flight")
	started := u.device.uploads.Load()
	testkit.RequireCode(t, status.Cancelled, upload.Wait(soon(t)))
	assert.Equal(t, started, u.device.uploads.Load())
}

func TestAnUploadReportsItsDevicesFailure(t *testing.T) {
	u := newUploading(t, 10<<20)
	u.device.FailWith(errors.New("it fell off the bus"))
	require.ErrorContains(t, u.start().Wait(soon(t)), "copy to fake:0: it fell off the bus")
	assert.Zero(t, u.lent.Load())
}

func TestAnUploadRefusesDestinationsThatDoNotFit(t *testing.T) {
	u, other := newUploading(t, 8, 8), newUploading(t, 8, 9)
	for want, to := range map[string][]memory.Region{
		"2 tensors, but there are 1":         u.to[:1],
		"tensor 1 is not on a device":        {u.to[0], memory.HostRegion(make([]byte, 8))},
		"8 bytes, but its destination has 9": other.to,
		"an upload for each device":          {u.to[0], other.to[0]},
	} {
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(StartUpload(u.batch, to, 0)), want)
	}
	u.batch.Release()
	assert.Zero(t, u.lent.Load())
}
