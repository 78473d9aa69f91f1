#include "wrapper.h"

PodlinkCode PodlinkNodeServe(PodlinkNode node, const char *name, PodlinkSource source,
                             const PodlinkServeOptions *options, PodlinkFeed *feed,
                             PodlinkError *error) {
  return CALL_GO(goPodlinkNodeServe(node, name, source, options, feed, error));
}

PodlinkCode PodlinkFeedWait(PodlinkFeed feed, int32_t readers, int64_t timeout_us,
                            PodlinkCancellation cancellation, PodlinkError *error) {
  return CALL_GO(goPodlinkFeedWait(feed, readers, timeout_us, cancellation, error));
}

PodlinkCode PodlinkFeedClose(PodlinkFeed feed, PodlinkError *error) {
  return CALL_GO(goPodlinkFeedClose(feed, error));
}

PodlinkCode PodlinkFeedStats(PodlinkFeed feed, PodlinkBytes *json, PodlinkError *error) {
  return CALL_GO(goPodlinkFeedStats(feed, json, error));
}

PodlinkCode PodlinkNodeRead(PodlinkNode node, const char *name, const char *const *addresses,
                            size_t count, const PodlinkReadOptions *options, PodlinkReader *reader,
                            PodlinkError *error) {
  return CALL_GO(goPodlinkNodeRead(node, name, (char **)addresses, count, options, reader, error));
}

PodlinkCode PodlinkReaderNext(PodlinkReader reader, int64_t timeout_us,
                              PodlinkCancellation cancellation, PodlinkBatch *batch, bool *end,
                              PodlinkError *error) {
  return CALL_GO(goPodlinkReaderNext(reader, timeout_us, cancellation, batch, end, error));
}

PodlinkCode PodlinkReaderPeek(PodlinkReader reader, int64_t timeout_us,
                              PodlinkCancellation cancellation, PodlinkBatchList *batches,
                              int64_t *losses, PodlinkError *error) {
  return CALL_GO(goPodlinkReaderPeek(reader, timeout_us, cancellation, batches, losses, error));
}

PodlinkCode PodlinkReaderTake(PodlinkReader reader, PodlinkError *error) {
  return CALL_GO(goPodlinkReaderTake(reader, error));
}

PodlinkCode PodlinkReaderPeekAhead(PodlinkReader reader, int64_t timeout_us,
                                   PodlinkCancellation cancellation, const uint64_t *known,
                                   uint64_t *ids, size_t count, PodlinkBatchList *fresh,
                                   int64_t *losses, PodlinkError *error) {
  return CALL_GO(goPodlinkReaderPeekAhead(reader, timeout_us, cancellation, known, ids, count,
                                          fresh, losses, error));
}

PodlinkCode PodlinkReaderTakeId(PodlinkReader reader, uint64_t id, PodlinkError *error) {
  return CALL_GO(goPodlinkReaderTakeId(reader, id, error));
}

PodlinkCode PodlinkReaderStats(PodlinkReader reader, PodlinkBytes *json, PodlinkError *error) {
  return CALL_GO(goPodlinkReaderStats(reader, json, error));
}
