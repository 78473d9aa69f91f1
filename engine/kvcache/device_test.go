package kvcache_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/kvcache"
	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/tests/fakedevice"
	"podlink/tests/testkit"
)

// onEveryPath runs the other tests with devices too. These are about one that has stalled.

func awaitCopy(t *testing.T, device *fakedevice.Device) {
	testkit.Eventually(t, func() bool { return device.Pending() > 0 }, "no copy reached the device")
}

// stallWhileReadingAHold makes the hold "r" on a device of the far node, and returns once
// a pull of it is stuck in that device.
func stallWhileReadingAHold(t *testing.T) (p *pair, far cache, pull *kvcache.Transfer, resume func()) {
	device := fakedevice.New(t)
	p = newPair(t, "tcp", false)
	p.farDevice = device
	near, far := p.heldCaches(t, bytesLayout(1, 4, 64))
	p.holdAll(t, far)
	resume = device.Stall()
	t.Cleanup(resume)
	pull = p.pullLayers(t, near, 0, 1, true)
	awaitCopy(t, device)
	return p, far, pull, resume
}

// requireAtWork uses the far node's lock, its events, and its connection to the near one.
func (p *pair) requireAtWork(t *testing.T) {
	host := &pair{near: p.near, far: p.far, peer: p.peer}
	near, far := host.heldCaches(t, bytesLayout(1, 1, 64))
	far.fill(7)
	require.NoError(t, p.far.Caches().Hold("other", far.Cache, []int64{0}, testkit.Timeout, nil))
	require.NoError(t, outcome(p.pullHeld("other", near, 0)))
	require.Equal(t, released("other", kvcache.Pulled), nextEvent(t, p.far))
	require.Equal(t, near.size(), near.count(7))
}

func TestAHoldThatADeviceIsReadingEndsLateAndHoldsUpNothingElse(t *testing.T) {
	for _, tt := range []struct {
		name   string
		end    func(p *pair, far cache) error
		reason kvcache.Reason
	}{
		{"withdrawn", func(p *pair, _ cache) error { p.far.Caches().Withdraw("r"); return nil }, kvcache.Withdrawn},
		{"declined", func(p *pair, _ cache) error { return p.near.Caches().Decline(t.Context(), p.peer, "r") }, kvcache.Declined},
		{"its cache closed", func(_ *pair, far cache) error { far.Close(); return nil }, kvcache.Withdrawn},
	} {
		t.Run(tt.name, func(t *testing.T) {
			p, far, pull, resume := stallWhileReadingAHold(t)
			pull.Cancel()

			ended := testkit.Start(func() error { return tt.end(p, far) })
			testkit.Eventually(t, func() bool {
				if !far.Gate().Enter() {
					return true
				}
				far.Gate().Leave()
				return testkit.ErrOf(p.near.Caches().Claim(t.Context(), p.peer, "r")) != nil
			})
			p.requireAtWork(t)
			require.Empty(t, ended, "the blocks were given back while the device was reading them")
			stats := p.far.Caches().Stats()
			require.Equal(t, []int{1, 0}, []int{stats.Holds, stats.UnreadEvents})

			resume()
			require.NoError(t, testkit.Receive(t, ended))
			require.Equal(t, 1, p.far.Caches().Stats().UnreadEvents)
			require.Equal(t, released("r", tt.reason), nextEvent(t, p.far))
		})
	}
}

func TestAKeyIsHeldAgainOnlyAfterItsLastHoldHasDrained(t *testing.T) {
	p, far, _, resume := stallWhileReadingAHold(t)
	p.near.Close()
	again := testkit.Start(func() (err error) {
		for err = status.Errorf(status.AlreadyExists, ""); status.CodeOf(err) == status.AlreadyExists; time.Sleep(time.Millisecond) {
			err = p.far.Caches().Hold("r", far.Cache, nil, time.Nanosecond, nil)
		}
		return err
	})
	require.Never(t, func() bool { return len(again) > 0 }, 50*time.Millisecond, time.Millisecond)
	resume()
	require.NoError(t, testkit.Receive(t, again))
	require.Equal(t, released("r", kvcache.PeerDied), nextEvent(t, p.far))
	require.Equal(t, released("r", kvcache.Expired), nextEvent(t, p.far))
}

func TestAFenceWaitsForTheDeviceAndHoldsUpNothingElse(t *testing.T) {
	for _, fabric := range []string{"shm", "tcp"} {
		for _, closing := range []bool{false, true} {
			device := fakedevice.New(t)
			p, layout := newPair(t, fabric, false), bytesLayout(1, 4, 64)
			p.addCache(t, p.far, "kv", layout, kvcache.ReadWrite).fill(1)
			address, contents := device.Alloc(t, layout.TensorBytes())
			givenBack := make(chan struct{}, 1)
			near := cache{testkit.Must(kvcache.WrapDevice(layout, device, []memory.DeviceAddress{address}, func() { givenBack <- struct{}{} })), [][]byte{contents}}
			require.NoError(t, p.near.Caches().Add("", near.Cache, kvcache.ReadWrite))

			resume := device.Stall()
			defer resume()
			pull := testkit.Must(p.remote(t, "kv").Pull(near.everything()))
			awaitCopy(t, device)
			fence := map[bool]func(){false: pull.Cancel, true: near.Close}[closing]
			fenced := testkit.Start(func() int {
				fence()
				return device.Pending()
			})
			p.requireAtWork(t)
			require.False(t, pull.IsDone())
			require.Empty(t, givenBack)
			resume()
			require.Zero(t, testkit.Receive(t, fenced), "copies were pending after the fence")
			near.Close()
			require.Len(t, givenBack, 1)
		}
	}
}

func TestACacheOnADeviceIsNeverHostMemory(t *testing.T) {
	device, layout := fakedevice.New(t), bytesLayout(2, 4, 4)
	address, _ := device.Alloc(t, 32)
	onDevice, err := kvcache.WrapDevice(layout, device, []memory.DeviceAddress{address + 16, address}, nil)
	require.NoError(t, err)
	defer onDevice.Close()
	require.Nil(t, onDevice.Bytes(0))
	testkit.RequireCode(t, status.FailedPrecondition, testkit.ErrOf(onDevice.Tensors()), "lies on fake:0")

	for want, addresses := range map[string][]memory.DeviceAddress{
		"tensors 0 and 1 share memory":         {address, address + 15},
		"2 tensors, but there are 1 addresses": {address},
	} {
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(kvcache.WrapDevice(layout, device, addresses, nil)), want)
	}
	testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(kvcache.WrapDevice(layout, nil, nil, nil)), "use Wrap")
}
