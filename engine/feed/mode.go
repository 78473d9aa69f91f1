package feed

import "podlink/engine/status"

// mode is how a feed shares its batches out.
type mode uint8

const (
	firstCome mode = iota
	coordinated
	crossTrainer
)

func (m mode) String() string {
	return [...]string{"first come, first served", "coordinated", "cross-trainer"}[m]
}

func (m mode) howToRead() string {
	return [...]string{"with neither a consumer nor a trainer", "with a consumer index", "with a trainer id"}[m]
}

func (o ServeOptions) mode() (mode, error) {
	switch {
	case o.Consumers < 0 || o.Consumers > MaxConsumers:
		return 0, status.Errorf(status.InvalidArgument, "there are %d consumers, but there must be 1 to %d", o.Consumers, MaxConsumers)
	case o.CacheBytes < 0:
		return 0, status.Errorf(status.InvalidArgument, "a cache of %d bytes is negative", o.CacheBytes)
	case o.Consumers > 0 && o.CacheBytes > 0:
		return 0, status.Errorf(status.InvalidArgument, "it has both consumers and a cache, but a feed is either coordinated or cross-trainer")
	case o.Consumers > 0:
		return coordinated, nil
	case o.CacheBytes > 0:
		return crossTrainer, nil
	}
	return firstCome, nil
}

func (o ReadOptions) opening(name string) (opening, error) {
	switch {
	case o.Consumer != nil && o.Trainer != "":
		return opening{}, status.Errorf(status.InvalidArgument, "a reader is either a consumer or a trainer, but this one is both")
	case o.Consumer != nil && (*o.Consumer < 0 || *o.Consumer >= MaxConsumers):
		return opening{}, status.Errorf(status.InvalidArgument, "the consumer's index is %d, but must be from 0 to %d", *o.Consumer, MaxConsumers-1)
	case o.Consumer != nil:
		return opening{name: name, mode: coordinated, consumer: *o.Consumer}, nil
	case o.Trainer != "":
		return opening{name: name, mode: crossTrainer, trainer: o.Trainer}, checkName("the trainer's id", o.Trainer)
	}
	return opening{name: name}, nil
}
