package feed

import (
	"sync"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

// MaxSubscriptions is the most readers that one node may have at another.
const MaxSubscriptions = 2048

// route is one end of a subscription. The reader chooses the id, which starts
// every later call in both directions.
type route struct {
	session *rpc.Session
	id      uint64
}

// addressTo puts a subscription's id before a message.
func addressTo[T any](r route, message T) addressed[T] { return addressed[T]{r.id, message} }

// routes finds this node's ends of the subscriptions. The zero value is empty.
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

// byRoute makes a handler that passes each request to the end of the subscription that it names.
func byRoute[End, T any](table *routes[End], serve func(*End, *rpc.Incoming, T) error) func(*rpc.Incoming, addressed[T]) error {
	return func(in *rpc.Incoming, m addressed[T]) error {
		end := table.find(route{in.Session, m.subscription})
		if end == nil {
			return errGone
		}
		return serve(end, in, m.message)
	}
}
