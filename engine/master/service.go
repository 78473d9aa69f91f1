package master

import "podlink/engine/rpc"

// Service is a node's part in this package.
type Service struct{}

// NewService registers the package's methods with a hub.
func NewService(*rpc.Hub) *Service { return &Service{} }

// Stats describes a service at one moment.
type Stats struct{}

// Stats returns the current figures.
func (s *Service) Stats() Stats { return Stats{} }

// Close ends the service's work, while the links are still up.
func (s *Service) Close() {}
