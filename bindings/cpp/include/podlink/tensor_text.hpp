// A tensor's items as text, in the form of TensorFlow's DebugString.
#ifndef PODLINK_TENSOR_TEXT_HPP
#define PODLINK_TENSOR_TEXT_HPP

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <string>
#include <string_view>

#include "podlink/data_type.hpp"
#include "podlink/tensor_shape.hpp"

namespace podlink::internal {

// A lent tensor need not be aligned.
template <typename T>
T LoadItem(const void *items, size_t i) {
  T value;
  std::memcpy(&value, static_cast<const char *>(items) + i * sizeof value, sizeof value);
  return value;
}

// Few digits if they give the value back, and otherwise enough.
template <typename T>
std::string RealText(T value) {
  char text[32];
  for (int digits : {std::numeric_limits<T>::digits10, std::numeric_limits<T>::max_digits10}) {
    std::snprintf(text, sizeof text, "%.*g", digits, static_cast<double>(value));
    if (static_cast<T>(std::strtod(text, nullptr)) == value) break;
  }
  return text;
}

// Widens a 16-bit float in the manner of IEEE 754.
inline float Widen(uint16_t bits, int fraction_bits) {
  int top = (1 << (15 - fraction_bits)) - 1, one = 1 << fraction_bits;
  int exponent = bits >> fraction_bits & top, fraction = bits % one;
  float size = std::ldexp(static_cast<float>(exponent ? one + fraction : fraction),
                          std::max(exponent, 1) - top / 2 - fraction_bits);
  if (exponent == top) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

inline std::string Escaped(std::string_view bytes) {
  constexpr std::string_view kSpecial = "\n\r\t\"'\\", kLetters = "nrt\"'\\";
  std::string text;
  for (char c : bytes) {
    if (size_t at = kSpecial.find(c); at != kSpecial.npos) {
      text += {'\\', kLetters[at]};
    } else if (static_cast<unsigned char>(c) < ' ' || c == '\177') {
      text += {'\\', "01"[c >> 6], "01234567"[c >> 3 & 7], "01234567"[c & 7]};
    } else {
      text += c;
    }
  }
  return text;
}

inline std::string ItemText(DataType type, const void *items, size_t i) {
  if (type == DT_STRING) return Escaped(static_cast<const tstring *>(items)[i]);
  if (type == DT_BOOL || type == DT_UINT8) return std::to_string(LoadItem<uint8_t>(items, i));
  if (type == DT_UINT16) return std::to_string(LoadItem<uint16_t>(items, i));
  if (type == DT_UINT32) return std::to_string(LoadItem<uint32_t>(items, i));
  if (type == DT_UINT64) return std::to_string(LoadItem<uint64_t>(items, i));
  if (type == DT_INT8) return std::to_string(LoadItem<int8_t>(items, i));
  if (type == DT_INT16) return std::to_string(LoadItem<int16_t>(items, i));
  if (type == DT_INT32) return std::to_string(LoadItem<int32_t>(items, i));
  if (type == DT_INT64) return std::to_string(LoadItem<int64_t>(items, i));
  if (type == DT_HALF) return RealText(Widen(LoadItem<uint16_t>(items, i), 10));
  if (type == DT_BFLOAT16) return RealText(Widen(LoadItem<uint16_t>(items, i), 7));
  if (type == DT_FLOAT) return RealText(LoadItem<float>(items, i));
  if (type == DT_DOUBLE) return RealText(LoadItem<double>(items, i));
  return "?";
}

// The first `shown` items. Every axis but the first has brackets: "[1 2][3...]...".
inline std::string Summary(DataType type, const void *items, const TensorShape &shape,
                           int64_t shown) {
  auto axes_that_start_at = [&](int64_t i) {
    size_t axes = 0;
    for (int axis = shape.dims() - 1; axis > 0 && i % shape.dim_size(axis) == 0; axis--)
      i /= shape.dim_size(axis), axes++;
    return axes;
  };
  std::string text;
  size_t open = 0;
  for (int64_t i = 0; i < shown; i++) {
    size_t starting = axes_that_start_at(i), ending = axes_that_start_at(i + 1);
    text += starting > 0 || i == 0 ? std::string(starting, '[') : " ";
    text += ItemText(type, items, static_cast<size_t>(i));
    if (i + 1 == shown && ending == 0 && shape.dims() > 1) text += "...";
    text.append(ending, ']');
    open = open + starting - ending;
  }
  return text.append(open, ']') + (shown < shape.num_elements() ? "..." : "");
}

}  // namespace podlink::internal

#endif
