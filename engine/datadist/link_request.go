package datadist

import "podlink/engine/link"

var errMixed = invalid("the node has the mix role, which does not link; switch its role first")

// RunLinkRequest is link.Handler.Run, except that a node in the Mix role refuses every entry.
func (s *Service) RunLinkRequest(request link.Request) link.Answer {
	s.roleMu.RLock()
	defer s.roleMu.RUnlock()
	if s.mixed {
		request.Refusal = errMixed
	}
	return s.hub.Links().Run(request)
}
