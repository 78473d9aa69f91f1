package kvcache

import (
	"time"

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
	pushPartsMethod  = call.Method[[]offer, call.None]{Name: "kv.push_parts", Request: codeOffers}

	claimMethod   = call.Method[string, claim]{Name: "kv.claim", Request: call.Rest[string], Reply: codeClaim, Repeatable: true}
	settleMethod  = call.Method[settlement, call.None]{Name: "kv.settle", Request: codeSettlement}
	declineMethod = call.Method[string, call.None]{Name: "kv.decline", Request: call.Rest[string]}

	// claimAllMethod takes the place of claimMethod with a peer that has rpc.FeatureSharedHolds.
	claimAllMethod      = call.Method[claimRequest, []claim]{Name: "kv.claim_all", Request: codeClaimRequest, Reply: codeClaims, Repeatable: true}
	declineSharedMethod = call.Method[refusal, call.None]{Name: "kv.decline_shared", Request: codeRefusal}
	renewMethod         = call.Method[renewal, call.None]{Name: "kv.renew", Request: codeRenewal, Repeatable: true}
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

// hasStrides is a bit in the count of tensors, only for a peer that has rpc.FeatureStrides.
const hasStrides = 1 << 31

func codeLayout(c *call.Coder, l *Layout) {
	count := l.Tensors
	if l.Strides != nil {
		count |= hasStrides
	}
	if call.U32(c, &count); c.Reading() {
		l.Tensors = count &^ hasStrides
		l.DType, l.Shape, _ = tensor.ReadSpec(c.Reader())
	} else {
		tensor.WriteSpec(c.Writer(), l.DType, l.Shape)
	}
	if count&hasStrides != 0 {
		call.List(c, &l.Strides, tensor.MaxRank, 8, call.U64[int64])
	}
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

func codeOffers(c *call.Coder, offers *[]offer) {
	if call.List(c, offers, MaxParts, 2*8, codePartOffer); len(*offers) == 0 {
		c.Failf("a push has no part")
	}
}

func codePartOffer(c *call.Coder, o *offer) {
	inRanges := o.plan.ranges != nil
	if call.Bool(c, &inRanges); inRanges {
		codeRangeOffer(c, o)
		return
	}
	codeOffer(c, o)
	for _, s := range []*side{&o.plan.from, &o.plan.to} {
		call.List(c, &s.slice, maxSlices, 3*8+1, codeSlice)
	}
}

func codeSlice(c *call.Coder, s *Slice) {
	call.U64(c, &s.Start)
	call.U64(c, &s.Stop)
	call.U64(c, &s.Step)
	call.U8(c, &s.Kind)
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

// claim is one cache of a hold, as its owner describes it.
type claim struct {
	cache uint64
	grant mover.Grant
	part  side
	name  string
}

func codeClaim(c *call.Coder, h *claim) {
	call.U64(c, &h.cache)
	mover.CodeGrant(c, &h.grant)
	codeSide(c, &h.part)
}

func codeClaims(c *call.Coder, claims *[]claim) {
	call.List(c, claims, MaxParts, 8, func(c *call.Coder, h *claim) {
		codeClaim(c, h)
		call.Text(c, &h.name)
	})
	if len(*claims) == 0 {
		c.Failf("a hold has no cache")
	}
}

type claimRequest struct {
	key  string
	wait bool
}

func codeClaimRequest(c *call.Coder, r *claimRequest) {
	codeKey(c, &r.key)
	call.Bool(c, &r.wait)
}

// codeKey bounds a key that the owner may keep.
func codeKey(c *call.Coder, key *string) {
	if call.Text(c, key); len(*key) > MaxTextBytes {
		c.Failf("a key has %d bytes", len(*key))
	}
}

// refusal declines a hold, for one of its readers.
type refusal struct {
	key      string
	readers  int
	remember bool
}

func codeRefusal(c *call.Coder, r *refusal) {
	codeKey(c, &r.key)
	call.Bounded(c, &r.readers, "the number of readers", 0, MaxReaders)
	call.Bool(c, &r.remember)
}

type renewal struct {
	keys  []string
	lease time.Duration
}

func (r renewal) check() error {
	for _, key := range r.keys {
		if err := checkText("key", key); err != nil {
			return err
		}
	}
	return checkLease(r.lease)
}

func codeRenewal(c *call.Coder, r *renewal) {
	call.List(c, &r.keys, MaxEvents, 1, codeKey)
	call.U64(c, &r.lease)
}

// settlement ends a pull of a hold. It succeeds only if the hold is still valid, and
// then counts as one of its readers, unless it keeps the hold.
type settlement struct {
	key     string
	grantID uint64
	keep    bool
	tag     string
	readers int
}

func codeSettlement(c *call.Coder, s *settlement) {
	call.Text(c, &s.key)
	call.U64(c, &s.grantID)
	call.Bool(c, &s.keep)
	call.Text(c, &s.tag)
	if call.Optional(c, s.readers > 1) {
		call.Bounded(c, &s.readers, "the number of readers", 0, MaxReaders)
	}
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
