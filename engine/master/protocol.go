package master

import (
	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/tensor"
)

// The calls that a Service answers. Tensors and graphs travel as a message's buffers.
var (
	createMethod      = newMethod("master.create_session", codeCreateRequest, codeCreateResponse)
	extendMethod      = newMethod("master.extend_session", codeExtendRequest, call.U64[int64])
	runStepMethod     = newStepMethod("master.run_step", codeRunStepRequest)
	setupMethod       = newMethod("master.partial_run_setup", codePrepareRequest, call.Text)
	abandonMethod     = newMethod[partialRunName, call.None]("master.abandon_partial_run", codePartialRunName, nil)
	closeMethod       = newMethod[string, call.None]("master.close_session", call.Text, nil)
	devicesMethod     = newMethod("master.list_devices", call.Text, codeDevices)
	resetMethod       = newMethod[ResetRequest, call.None]("master.reset", codeResetRequest, nil)
	makeMethod        = newMethod("master.make_callable", codePrepareRequest, call.U64[int64])
	runCallableMethod = newStepMethod("master.run_callable", codeRunCallableRequest)
	releaseMethod     = newMethod[Callable, call.None]("master.release_callable", codeCallable, nil)
	functionMethod    = newStepMethod("master.call", codeFunctionRequest)
)

// envelope is what every request travels in.
type envelope[Q any] struct {
	// ownLimit says that the caller chose the time limit, so the master's default does not apply.
	ownLimit bool
	request  Q
}

type method[Q, R any] = call.Method[envelope[Q], R]

func newMethod[Q, R any](name string, request call.Layout[Q], reply call.Layout[R]) *method[Q, R] {
	return &method[Q, R]{Name: name, Reply: reply, Request: func(c *call.Coder, e *envelope[Q]) {
		call.Bool(c, &e.ownLimit)
		request(c, &e.request)
	}}
}

func newStepMethod[Q any](name string, request call.Layout[Q]) *method[Q, Result] {
	m := newMethod(name, request, codeResult)
	m.ReleaseReply = func(result Result) { ReleaseAll(result.Values) }
	return m
}

// minItemBytes is the size of the smallest item of any list, which is a scalar's description.
const minItemBytes = 3

func codeList[T any](c *call.Coder, items *[]T, item call.Layout[T]) {
	call.List(c, items, MaxNames, minItemBytes, item)
}

func codeValue(c *call.Coder, v *Value) {
	if to := c.Session(); to != nil && !to.TakesColumns() && v.HasColumns() {
		expanded, err := v.ExpandColumns()
		if err != nil {
			c.Fail(err)
			return
		}
		defer expanded.Release()
		v = &expanded
	}
	call.Text(c, &v.Structure)
	codeList(c, &v.Tensors, codeTensor)
}

func codeTensor(c *call.Coder, t *tensor.Tensor) {
	if !c.Reading() {
		if to := c.Session(); to != nil && t.DType == tensor.String && !to.Has(rpc.FeatureStrings) {
			c.Fail(to.Require(rpc.FeatureStrings, "a string tensor"))
		}
		t.WriteDescription(c.Writer())
		call.Buffer(c, &t.Data)
		return
	}
	size := t.ReadDescription(c.Reader())
	if call.Buffer(c, &t.Data); t.Data.Len() != size {
		c.Failf("a %v tensor of shape %v needs %d bytes, but has %d", t.DType, t.Shape, size, t.Data.Len())
	} else if err := tensor.Check(t.DType, t.Shape, t.Data.Bytes()); err != nil {
		c.Failf("%v", err)
	}
}

// codeGraph uses a buffer, because a graph may be too large for a record.
func codeGraph(c *call.Coder, graph *[]byte) {
	if c.Reading() {
		var data memory.Buffer
		call.Buffer(c, &data)
		*graph = data.Bytes()
		return
	}
	data, err := memory.Clone(*graph)
	if err != nil {
		c.Fail(err)
		return
	}
	defer data.Release()
	call.Buffer(c, &data)
}

func codeCreateRequest(c *call.Coder, r *CreateSessionRequest) {
	codeGraph(c, &r.GraphDef)
	call.Bytes(c, &r.Config)
	call.Bytes(c, &r.Cluster)
	codeList(c, &r.DeviceFilters, call.Text)
	call.Text(c, &r.Target)
}

func codeCreateResponse(c *call.Coder, r *CreateSessionResponse) {
	call.Text(c, &r.Session)
	call.U64(c, &r.GraphVersion)
}

func codeExtendRequest(c *call.Coder, r *ExtendSessionRequest) {
	call.Text(c, &r.Session)
	codeGraph(c, &r.GraphDef)
	call.U64(c, &r.CurrentGraphVersion)
}

func codeSignature(c *call.Coder, s *Signature) {
	codeList(c, &s.Feeds, call.Text)
	codeList(c, &s.Fetches, call.Text)
	codeList(c, &s.Targets, call.Text)
}

func codeRunStepRequest(c *call.Coder, r *RunStepRequest) {
	call.Text(c, &r.Session)
	codeSignature(c, &r.Signature)
	codeList(c, &r.Values, codeValue)
	call.Bytes(c, &r.Options)
	call.Text(c, &r.PartialRun)
	call.U64(c, &r.RequestID)
}

func codePrepareRequest(c *call.Coder, r *PrepareRequest) {
	call.Text(c, &r.Session)
	codeSignature(c, &r.Signature)
	call.Bytes(c, &r.Options)
	call.U64(c, &r.RequestID)
}

func codePartialRunName(c *call.Coder, n *partialRunName) {
	call.Text(c, &n.graphSession)
	call.Text(c, &n.handle)
}

func codeCallable(c *call.Coder, r *Callable) {
	call.Text(c, &r.Session)
	call.U64(c, &r.Handle)
}

func codeRunCallableRequest(c *call.Coder, r *RunCallableRequest) {
	codeCallable(c, &r.Callable)
	codeList(c, &r.Values, codeValue)
	call.U64(c, &r.RequestID)
}

func codeFunctionRequest(c *call.Coder, r *functionRequest) {
	call.Text(c, &r.name)
	codeList(c, &r.inputs, codeValue)
}

func codeResult(c *call.Coder, r *Result) {
	codeList(c, &r.Values, codeValue)
	call.Bytes(c, &r.Metadata)
}

func codeResetRequest(c *call.Coder, r *ResetRequest) {
	codeList(c, &r.Containers, call.Text)
	codeList(c, &r.DeviceFilters, call.Text)
}

func codeDevices(c *call.Coder, d *Devices) {
	codeList(c, &d.Local, codeDevice)
	codeList(c, &d.Remote, codeDevice)
}

func codeDevice(c *call.Coder, d *Device) {
	call.Text(c, &d.Name)
	call.Text(c, &d.Type)
	call.U64(c, &d.MemoryBytes)
}
