package cudatest

import (
	"bytes"
	"testing"
	"time"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheDriversNameFindsTheStandIn(t *testing.T) {
	driver := Load(t)
	file, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	require.NoError(t, err)
	var start func(flags uint32) int32
	purego.RegisterLibFunc(&start, file, "cuInit")
	before := driver.Calls("cuInit")
	driver.Fail("cuInit", 100, 1)
	assert.Equal(t, []int32{100, 0}, []int32{start(0), start(0)})
	assert.Equal(t, before+2, driver.Calls("cuInit"))
}

func TestAStalledFillLandsOnResuming(t *testing.T) {
	driver := Load(t)
	address, stream := driver.AllocUnshareable(1, 4), driver.Stream(1)
	assert.NotEqual(t, make([]byte, 4), driver.Read(driver.Alloc(0, 4), 4), "fresh memory")
	resume := driver.Stall(1)
	driver.Fill(stream, address+1, 2, 9)
	driver.Write(address, []byte{1, 2, 3, 4})
	assert.Equal(t, []byte{1, 2, 3, 4}, driver.Read(address, 4))
	resume()
	filled := func() bool { return bytes.Equal([]byte{1, 9, 9, 4}, driver.Read(address, 4)) }
	require.Eventually(t, filled, time.Minute, time.Millisecond)
}
