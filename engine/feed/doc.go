// Package feed serves streams of batches by name, and reads them from any number of workers.
//
// # The path of a batch
//
// A reader subscribes to the feed at each worker. The worker then calls the reader with
// deliveries of one batch or several, and has a few of them out at a time. The reader answers a
// delivery with a receipt once its user has taken all the batches, or when it gives the rest back.
// That settles the delivery. Until then the batches still belong to the worker, so whatever
// becomes of a reader, those that its user did not take can go to another. An ending follows the
// last delivery. protocol.go declares all the calls.
//
// # Words
//
//   - The user is the code that takes batches from a Reader.
//   - A reader's credit is how many batches it wants in one delivery. It follows the user's speed.
//   - A reader is starved when its user has been waiting for a batch for a while.
//   - A recall asks a reader to give unused batches back, because another reader is starved.
//   - A batch's weight is about what it costs in bytes. The window bounds the weight that is out at one reader.
//   - A consumer is a reader of a coordinated feed, and a round is one batch for each consumer.
//
// # The worker's side
//
// A Feed (serve.go, feed.go) has a subscription for each reader (subscription.go). A policy decides
// who gets which batch, and draws them from the task runner through its backlog (backlog.go). There
// are two policies. A group (group.go, recall.go) gives each batch to one of its readers, and serves
// first-come-first-served and cross-trainer feeds. The rounds policy (rounds.go, rejoin.go) serves
// coordinated feeds. Every event changes some state under the feed's lock and then calls the policy's
// advance, which sends whatever has become possible.
//
// # The reader's side
//
// A Reader (reader.go) has a worker for each address (worker.go, hosts.go, reread.go), whose goroutine
// keeps a subscription open there. The reader's end of that subscription is an upstream (upstream.go).
// It puts the deliveries in order and queues their batches for the user (take.go), whose progress goes
// back to the workers (reports.go, pace.go). For a consumer, lockstep (lockstep.go) stands before that
// queue, so that all consumers visit the workers in the same order. If a worker is lost, they vote
// on where its rounds end (agreement.go). A user whose batches go to a device looks down the queue
// (ahead.go), and copies them there before it takes them (upload.go).
//
// # Locks
//
// One lock guards a Feed with its policies and subscriptions, and another a Reader with its workers
// and upstreams. Their private methods expect that lock unless they take it themselves. Calls,
// replies and releases wait until it is unlocked, because a call may complete at once, and a release
// may run the host's code.
package feed
