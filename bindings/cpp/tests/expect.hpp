// Checks that the C++ tests share.
#ifndef PODLINK_TESTS_EXPECT_HPP
#define PODLINK_TESTS_EXPECT_HPP

#include <gtest/gtest.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include "podlink/status.hpp"

#define EXPECT_OK(status) EXPECT_EQ(status, ::podlink::OkStatus())
#define ASSERT_OK(status) ASSERT_EQ(status, ::podlink::OkStatus())

// The text of the std::invalid_argument that `misuse` throws.
template <typename Misuse>
std::string Complaint(Misuse misuse) {
  try {
    misuse();
  } catch (const std::invalid_argument &thrown) {
    return thrown.what();
  }
  return "none";
}

// Waits up to a minute for something that another thread brings about.
template <typename Condition>
bool Eventually(Condition condition) {
  for (int tries = 0; tries < 60000 && !condition(); tries++)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return condition();
}

#endif
