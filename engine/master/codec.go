package master

import (
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/engine/wire"
)

// coder writes a record, or reads one if it has a reader, so that one function
// describes each layout. Tensors and graphs travel as the message's buffers.
type coder struct {
	r       *wire.Reader
	w       wire.Writer
	buffers []memory.Buffer // those written so far, or those not yet read
	err     error           // of writing
	expand  bool            // the reader does not take columns
}

// layout describes the record of a T.
type layout[T any] func(*coder, *T)

// encode returns a message that has references of its own.
func (l layout[T]) encode(value T, columns bool) (rpc.Message, error) {
	c := coder{w: make(wire.Writer, 0, 128), expand: !columns}
	l(&c, &value)
	if c.err != nil {
		memory.ReleaseAll(c.buffers)
		return rpc.Message{}, c.err
	}
	return rpc.Message{Body: c.w, Buffers: c.buffers}, nil
}

// decode returns a value that uses each of the message's references once.
func (l layout[T]) decode(m rpc.Message) (value T, err error) {
	c := coder{r: wire.NewReader(m.Body), buffers: m.Buffers}
	l(&c, &value)
	if len(c.buffers) > 0 {
		c.r.Failf("%d buffers are left over", len(c.buffers))
	}
	if err := c.r.Finish(); err != nil {
		var zero T
		return zero, err
	}
	return value, nil
}

func field[T any](c *coder, p *T, read func(*wire.Reader) T, write func(*wire.Writer, T)) {
	if c.r != nil {
		*p = read(c.r)
	} else {
		write(&c.w, *p)
	}
}

func (c *coder) text(p *string)  { field(c, p, (*wire.Reader).Text, (*wire.Writer).Text) }
func (c *coder) bytes(p *[]byte) { field(c, p, (*wire.Reader).Bytes, (*wire.Writer).Bytes) }
func (c *coder) int(p *int64)    { field(c, p, (*wire.Reader).I64, (*wire.Writer).I64) }
func (c *coder) bool(p *bool)    { field(c, p, (*wire.Reader).Bool, (*wire.Writer).Bool) }

// list codes up to MaxNames items, each of which takes at least three bytes.
func list[T any](c *coder, items *[]T, item layout[T]) {
	n := len(*items)
	if c.r != nil {
		n = c.r.Count(3)
	}
	switch {
	case n > MaxNames && c.r != nil:
		c.r.Failf("a list has %d items, but the limit is %d", n, MaxNames)
		return
	case n > MaxNames:
		c.err = status.Errorf(status.ResourceExhausted, "a list has %d items, but the limit is %d", n, MaxNames)
		return
	case c.r == nil:
		c.w.Count(n)
	case n > 0:
		*items = make([]T, n)
	}
	for i := 0; i < n && (c.r == nil || c.r.Err() == nil); i++ {
		item(c, &(*items)[i])
	}
}

func (c *coder) names(p *[]string) { list(c, p, (*coder).text) }
func (c *coder) values(p *[]Value) { list(c, p, (*coder).value) }

func (c *coder) value(v *Value) {
	if c.expand && v.HasColumns() {
		expanded, err := v.ExpandColumns()
		if err != nil {
			c.err = err
			return
		}
		defer expanded.Release()
		v = &expanded
	}
	c.text(&v.Structure)
	list(c, &v.Tensors, (*coder).tensor)
}

func (c *coder) tensor(t *tensor.Tensor) {
	if c.r == nil {
		tensor.WriteSpec(&c.w, t.DType, t.Shape)
		c.buffers = append(c.buffers, t.Data.Retain())
		return
	}
	var size int
	t.DType, t.Shape, size = tensor.ReadSpec(c.r)
	if t.Data = c.nextBuffer(); t.Data.Len() != size {
		c.r.Failf("a %v tensor of shape %v needs %d bytes, but has %d", t.DType, t.Shape, size, t.Data.Len())
	}
}

// graph codes bytes that may be too large for a record.
func (c *coder) graph(p *[]byte) {
	if c.r != nil {
		*p = c.nextBuffer().Bytes()
	} else if copied, err := memory.Clone(*p); err != nil {
		c.err = err
	} else {
		c.buffers = append(c.buffers, copied)
	}
}

func (c *coder) nextBuffer() (b memory.Buffer) {
	if len(c.buffers) == 0 {
		c.r.Failf("a buffer is missing")
		return b
	}
	b, c.buffers = c.buffers[0], c.buffers[1:]
	return b
}

func (c *coder) nothing(*struct{}) {}

func (c *coder) createRequest(r *CreateSessionRequest) {
	c.graph(&r.GraphDef)
	c.bytes(&r.Config)
	c.bytes(&r.Cluster)
	c.names(&r.DeviceFilters)
	c.text(&r.Target)
}

func (c *coder) createResponse(r *CreateSessionResponse) {
	c.text(&r.Session)
	c.int(&r.GraphVersion)
}

func (c *coder) extendRequest(r *ExtendSessionRequest) {
	c.text(&r.Session)
	c.graph(&r.GraphDef)
	c.int(&r.CurrentGraphVersion)
}

func (c *coder) signature(s *Signature) {
	c.names(&s.Feeds)
	c.names(&s.Fetches)
	c.names(&s.Targets)
}

func (c *coder) runStepRequest(r *RunStepRequest) {
	c.text(&r.Session)
	c.signature(&r.Signature)
	c.values(&r.Values)
	c.bytes(&r.Options)
	c.text(&r.PartialRun)
	c.int(&r.RequestID)
}

func (c *coder) prepareRequest(r *PrepareRequest) {
	c.text(&r.Session)
	c.signature(&r.Signature)
	c.bytes(&r.Options)
	c.int(&r.RequestID)
}

func (c *coder) partialRunName(n *partialRunName) {
	c.text(&n.session)
	c.text(&n.handle)
}

func (c *coder) callable(r *Callable) {
	c.text(&r.Session)
	c.int(&r.Handle)
}

func (c *coder) runCallableRequest(r *RunCallableRequest) {
	c.callable(&r.Callable)
	c.values(&r.Values)
	c.int(&r.RequestID)
}

func (c *coder) functionRequest(r *functionRequest) {
	c.text(&r.name)
	c.values(&r.inputs)
}

func (c *coder) result(r *Result) {
	c.values(&r.Values)
	c.bytes(&r.Metadata)
}

func (c *coder) resetRequest(r *ResetRequest) {
	c.names(&r.Containers)
	c.names(&r.DeviceFilters)
}

func (c *coder) devices(d *Devices) {
	list(c, &d.Local, (*coder).device)
	list(c, &d.Remote, (*coder).device)
}

func (c *coder) device(d *Device) {
	c.text(&d.Name)
	c.text(&d.Type)
	c.int(&d.MemoryBytes)
}
