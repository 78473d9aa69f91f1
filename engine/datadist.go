package engine

import "podlink/engine/datadist"

// DataDist takes LLM-DataDist's packed requests, and keeps the caches that they make.
func (n *Node) DataDist() *datadist.Service { return n.datadist }
