package feed

import (
	"sync"

	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// MaxSubscriptions is the most readers that one node may have at another.
const MaxSubscriptions = 2048

// route is one end of a subscription. The reader chooses the id, which starts
// every later call in both directions.
type route struct {
	session *rpc.Session
	id      uint64
}

func (r route) header() wire.Writer {
	w := make(wire.Writer, 0, 128)
	w.U64(r.id)
	return w
}

// tell makes a call without payload. done, which may be nil, hears how it went.
func (r route) tell(method string, m message, done func(error)) {
	body := r.header()
	m.write(&body)
	r.session.Start(rpc.Request{Method: method, Message: rpc.Message{Body: body}}, func(reply rpc.Message, err error) {
		reply.Release()
		if done != nil {
			done(err)
		}
	})
}

// routes finds the ends on this node. The zero value is empty.
type routes[T any] struct {
	mu   sync.Mutex
	ends map[*rpc.Session]map[uint64]*T
}

func (t *routes[T]) add(r route, end *T) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch ends := t.ends[r.session]; {
	case len(ends) >= MaxSubscriptions:
		return status.Errorf(status.ResourceExhausted, "%d readers are open between this node and %s, which is the limit", MaxSubscriptions, r.session)
	case ends[r.id] != nil:
		return status.Errorf(status.InvalidArgument, "malformed message: subscription %d is opened twice", r.id)
	case t.ends == nil:
		t.ends = map[*rpc.Session]map[uint64]*T{r.session: {r.id: end}}
	case ends == nil:
		t.ends[r.session] = map[uint64]*T{r.id: end}
	default:
		ends[r.id] = end
	}
	return nil
}

func (t *routes[T]) remove(r route) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.ends[r.session], r.id)
	if len(t.ends[r.session]) == 0 {
		delete(t.ends, r.session)
	}
}

func (t *routes[T]) find(r route) *T {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.ends[r.session][r.id]
}

var errGone = status.Errorf(status.NotFound, "the subscription is over")

// routed passes a request to the end that it names. Unless serve fails, it sees to
// the reply. It keeps references of its own to any buffers that it needs.
func routed[T any](table *routes[T], serve func(*T, *rpc.Incoming, *wire.Reader) error) func(*rpc.Incoming) {
	return func(request *rpc.Incoming) {
		defer request.Release()
		body, err := wire.NewReader(request.Body), errGone
		if end := table.find(route{request.Session, body.U64()}); end != nil {
			err = serve(end, request, body)
		}
		if err != nil {
			request.Fail(err)
		}
	}
}
