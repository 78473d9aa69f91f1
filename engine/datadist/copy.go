package datadist

import (
	"slices"
	"time"

	"podlink/engine/memory"
	"podlink/engine/status"
)

// Copy copies part of a row between caches, or whole rows within one. A request
// that is refused copies nothing.
func (s *Service) Copy(request []byte) (err error) {
	defer s.tallies.copies.finish(time.Now(), &err)
	c, err := parseCopy(request)
	if err != nil {
		return status.Annotate(err, "copy")
	}
	if len(c.rows) > 0 {
		return status.Annotate(s.copyRows(c), "copy blocks in cache %d", c.destinationID)
	}
	return status.Annotate(s.copyPart(c), "copy from cache %d to cache %d", c.sourceID, c.destinationID)
}

func (s *Service) copyRows(request copyRequest) error {
	c, err := s.table.use(request.destinationID)
	if err != nil {
		return err
	}
	defer s.table.done(c)
	if err := c.checkRows("block", request.rows...); err != nil {
		return err
	}
	for _, data := range contents(c.tensors) {
		for pair := range slices.Chunk(request.rows, 2) {
			copyUnlessSame(span{pair[1] * c.stride, c.stride}.of(data), span{pair[0] * c.stride, c.stride}.of(data))
		}
	}
	return nil
}

func (s *Service) copyPart(request copyRequest) error {
	source, err := s.table.use(request.sourceID)
	if err != nil {
		return err
	}
	defer s.table.done(source)
	destination, err := s.table.use(request.destinationID)
	if err != nil {
		return err
	}
	defer s.table.done(destination)

	if len(source.tensors) != len(destination.tensors) {
		return invalid("the source has %d tensors, but the destination has %d", len(source.tensors), len(destination.tensors))
	}
	if err := source.checkRows("source row", request.sourceRow); err != nil {
		return err
	}
	if err := destination.checkRows("destination row", request.destinationRow); err != nil {
		return err
	}
	part := span{request.offset, uint64(request.size)}
	if request.size == -1 && part.offset < source.stride {
		part.size = source.stride - part.offset
	}
	if part.size == 0 || !part.within(min(source.stride, destination.stride)) {
		return invalid("size %d at offset %d does not fit rows of %d bytes in the source and %d in the destination",
			request.size, part.offset, source.stride, destination.stride)
	}
	targets := from(contents(destination.tensors), request.destinationRow*destination.stride)
	for i, data := range from(contents(source.tensors), request.sourceRow*source.stride) {
		copyUnlessSame(part.of(targets[i]), part.of(data))
	}
	return nil
}

// copyUnlessSame is for the same part of two rows, which can overlap in no other way.
func copyUnlessSame(destination, source []byte) {
	if addressOf(destination) != addressOf(source) {
		memory.Copy(destination, source)
	}
}
