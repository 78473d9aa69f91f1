// Package dataset serves data sets by name, and reads them from any number of workers. A reader gets
// the same batches in the same order, each once, whichever workers come, go or crash.
//
// # The path of a batch
//
// The reader alone knows its position. It sends a worker an order for some batches, and the reply
// brings them, packed as a feed's are. A worker keeps nothing that matters, so what one fails to bring
// is ordered from another. protocol.go declares the calls.
//
// # The worker's side
//
// A Served (served.go) queues the orders. The host's threads fetch each as a Task (task.go), and make its
// batches. The orders for one open split form a stream, and run one after another. functions.go is
// such a host for Go.
//
// # The reader's side
//
// A Dataset (dataset.go) has a worker for each address (addresses.go, worker.go), and a Pass (pass.go) for
// each iteration. A pass starts at a position (position.go), which a state stores (state.go), and its
// user takes batches from it (take.go). Its work is a list of tracks (track.go). A track is a split or
// a run of indexes, whose batches arrive in order. An attempt (attempt.go) is one worker's work on one
// track. Every event changes some state and then calls schedule (schedule.go), which orders whatever
// has become possible.
//
// A track whose attempts are all late or out of reach gets another (late.go). One under which workers
// die is tried a batch at a time, until that passes or is found guilty (blame.go).
//
// # Locks
//
// One lock guards a Served, and another a Dataset with its workers and passes. Private methods expect
// that lock unless they take it themselves. Calls, replies and releases wait until it is unlocked.
package dataset
