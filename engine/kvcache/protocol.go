package kvcache

import (
	"podlink/engine/internal/call"
	"podlink/engine/internal/mover"
	"podlink/engine/tensor"
)

// The calls of this package. A cache's identity is the ID of the grant for all of it.
// Blocks themselves go through the movers, whose streamed one has a call of its own.
var (
	// findMethod turns a name into a cache's identity.
	findMethod = call.Method[string, uint64]{Name: "kv.find", Request: call.Rest[string], Reply: call.U64[uint64], Repeatable: true}
	// openMethod describes the cache of a grant.
	openMethod = call.Method[uint64, opened]{
		Name: "kv.open", Request: call.U64[uint64], Reply: codeOpened, Repeatable: true, Follow: true,
		ReleaseReply: func(o opened) { o.export.Release() },
	}
	// closedMethod tells a peer that has opened a cache to give its memory back, and is
	// answered once it has.
	closedMethod = call.Method[uint64, call.None]{Name: "kv.closed", Request: call.U64[uint64], Repeatable: true}
	pushMethod   = call.Method[offer, call.None]{Name: "kv.push", Request: codeOffer}
	notifyMethod = call.Method[notice, call.None]{Name: "kv.notify", Request: codeNotice}
	// pushRangesMethod is a method of its own, so that an older peer refuses it by name.
	pushRangesMethod = call.Method[offer, call.None]{Name: "kv.push_ranges", Request: codeRangeOffer}

	claimMethod   = call.Method[string, claim]{Name: "kv.claim", Request: call.Rest[string], Reply: codeClaim, Repeatable: true}
	settleMethod  = call.Method[settlement, call.None]{Name: "kv.settle", Request: codeSettlement}
	declineMethod = call.Method[string, call.None]{Name: "kv.decline", Request: call.Rest[string]}
)

// opened is a cache as its owner describes it.
type opened struct {
	Description
	grant  mover.Grant
	name   string
	export mover.Export
}

func codeOpened(c *call.Coder, o *opened) {
	mover.CodeGrant(c, &o.grant)
	call.Text(c, &o.name)
	codeLayout(c, &o.Layout)
	call.Bool(c, &o.ReadOnly)
	mover.CodeExport(c, &o.export, o.Tensors)
}

func codeLayout(c *call.Coder, l *Layout) {
	call.U32(c, &l.Tensors)
	if !c.Reading() {
		tensor.WriteSpec(c.Writer(), l.DType, l.Shape)
		return
	}
	l.DType, l.Shape, _ = tensor.ReadSpec(c.Reader())
	if err := l.check(); err != nil {
		c.Failf("%v", err)
	}
}

// offer asks a peer to read blocks under a grant.
type offer struct {
	destination, source uint64
	grant               mover.Grant
	plan                plan
}

func codeOffer(c *call.Coder, o *offer) {
	call.U64(c, &o.destination)
	call.U64(c, &o.source)
	mover.CodeGrant(c, &o.grant)
	call.Bool(c, &o.plan.anyDepth)
	codeSide(c, &o.plan.from)
	codeSide(c, &o.plan.to)
}

func codeRangeOffer(c *call.Coder, o *offer) {
	codeOffer(c, o)
	var ranges []Range
	if !c.Reading() {
		ranges = o.plan.ranges.ranges
	}
	call.List(c, &ranges, MaxRanges, 3*8, codeRange)
	if c.Reading() {
		var err error
		if o.plan.ranges, err = newRangeList(ranges); err != nil {
			c.Failf("%v", err)
		}
	}
}

func codeRange(c *call.Coder, r *Range) {
	call.U64(c, &r.Source)
	call.U64(c, &r.Destination)
	call.U64(c, &r.Bytes)
}

// notice tells the owner of a cache that a transfer with a tag is complete.
type notice struct {
	cache   uint64
	written bool
	tag     string
}

func codeNotice(c *call.Coder, n *notice) {
	call.U64(c, &n.cache)
	call.Bool(c, &n.written)
	call.Text(c, &n.tag)
}

// claim is a hold as its owner describes it.
type claim struct {
	cache uint64
	grant mover.Grant
	part  side
}

func codeClaim(c *call.Coder, h *claim) {
	call.U64(c, &h.cache)
	mover.CodeGrant(c, &h.grant)
	codeSide(c, &h.part)
}

// settlement ends a pull of a hold. It succeeds only if the hold is still valid, and
// then ends that too, unless it is kept.
type settlement struct {
	key     string
	grantID uint64
	keep    bool
	tag     string
}

func codeSettlement(c *call.Coder, s *settlement) {
	call.Text(c, &s.key)
	call.U64(c, &s.grantID)
	call.Bool(c, &s.keep)
	call.Text(c, &s.tag)
}

func codeSide(c *call.Coder, s *side) {
	call.U32(c, &s.layers.First)
	call.U32(c, &s.layers.End)
	if c.Reading() {
		s.readBlocks(c.Reader())
	} else {
		s.writeBlocks(c.Writer())
	}
}
