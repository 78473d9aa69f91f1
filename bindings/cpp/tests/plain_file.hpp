// What plain_file.cc, which knows no framework, offers to the files that do.
#ifndef PODLINK_TESTS_PLAIN_FILE_HPP
#define PODLINK_TESTS_PLAIN_FILE_HPP

#include "podlink/task_runner.hpp"

podlink::Tensor ReadOnlySeven();
podlink::StatusOr<podlink::Tensor> LastOfFirstElement(
    std::unique_ptr<podlink::AnyTaskIterator> iterator);

#endif
