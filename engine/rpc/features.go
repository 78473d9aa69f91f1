package rpc

// The first byte of an open's body has a bit for each thing that the sender understands.
const featureColumns = 1 << 0

// TakeColumns tells peers that batches may come as they are, with no
// tensor.Batch.ExpandColumns. Call it before the hub listens or dials.
func (h *Hub) TakeColumns() { h.features |= featureColumns }

// TakesColumns reports whether the peer's hub has called TakeColumns.
func (s *Session) TakesColumns() bool { return s.takesColumns }
