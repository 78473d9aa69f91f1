// The types of a tensor's items, with TensorFlow's names.
#ifndef PODLINK_DATA_TYPE_HPP
#define PODLINK_DATA_TYPE_HPP

#include <complex>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "podlink/tensor.h"

// Named here so that DataTypeOf is the same in every file, whatever else that includes.
namespace Eigen {
struct half;
struct bfloat16;
}  // namespace Eigen
namespace c10 {
struct Half;
struct BFloat16;
}  // namespace c10

namespace podlink {

using std::string;
using tstring = std::string;
using StringPiece = std::string_view;
using int8 = int8_t;
using int16 = int16_t;
using int32 = int32_t;
using int64 = int64_t;
using uint8 = uint8_t;
using uint16 = uint16_t;
using uint32 = uint32_t;
using uint64 = uint64_t;
using complex64 = std::complex<float>;
using complex128 = std::complex<double>;

// A PodlinkDType as one number, so every type has a value whether or not it has a name.
enum DataType : uint16_t {
  DT_INVALID = 0,
  DT_BOOL = PODLINK_BOOL << 8 | 8,
  DT_INT8 = PODLINK_INT << 8 | 8,
  DT_INT16 = PODLINK_INT << 8 | 16,
  DT_INT32 = PODLINK_INT << 8 | 32,
  DT_INT64 = PODLINK_INT << 8 | 64,
  DT_UINT8 = PODLINK_UINT << 8 | 8,
  DT_UINT16 = PODLINK_UINT << 8 | 16,
  DT_UINT32 = PODLINK_UINT << 8 | 32,
  DT_UINT64 = PODLINK_UINT << 8 | 64,
  DT_HALF = PODLINK_FLOAT << 8 | 16,
  DT_FLOAT = PODLINK_FLOAT << 8 | 32,
  DT_DOUBLE = PODLINK_FLOAT << 8 | 64,
  DT_BFLOAT16 = PODLINK_BFLOAT << 8 | 16,
  DT_COMPLEX64 = PODLINK_COMPLEX << 8 | 64,
  DT_COMPLEX128 = PODLINK_COMPLEX << 8 | 128,
  DT_FLOAT8_E4M3FN = PODLINK_FLOAT8_E4M3FN << 8 | 8,
  DT_FLOAT8_E4M3FNUZ = PODLINK_FLOAT8_E4M3FNUZ << 8 | 8,
  DT_FLOAT8_E4M3B11FNUZ = PODLINK_FLOAT8_E4M3B11FNUZ << 8 | 8,
  DT_FLOAT8_E5M2 = PODLINK_FLOAT8_E5M2 << 8 | 8,
  DT_FLOAT8_E5M2FNUZ = PODLINK_FLOAT8_E5M2FNUZ << 8 | 8,
  DT_FLOAT8_E8M0FNU = PODLINK_FLOAT8_E8M0FNU << 8 | 8,
  DT_STRING = PODLINK_STRING << 8 | 64,
};

using DataTypeVector = std::vector<DataType>;

constexpr DataType ToDataType(PodlinkDType dtype) {
  return static_cast<DataType>(dtype.kind << 8 | dtype.bits);
}

constexpr PodlinkDType ToDType(DataType type) {
  return {static_cast<uint8_t>(type >> 8), static_cast<uint8_t>(type)};
}

// The DataType of a C++ type, or DT_INVALID.
template <typename T>
constexpr DataType DataTypeOf() {
  if constexpr (std::is_same_v<T, bool>) return DT_BOOL;
  if constexpr (std::is_same_v<T, float>) return DT_FLOAT;
  if constexpr (std::is_same_v<T, double>) return DT_DOUBLE;
  if constexpr (std::is_same_v<T, complex64>) return DT_COMPLEX64;
  if constexpr (std::is_same_v<T, complex128>) return DT_COMPLEX128;
  if constexpr (std::is_same_v<T, tstring>) return DT_STRING;
  if constexpr (std::is_same_v<T, Eigen::half> || std::is_same_v<T, c10::Half>) return DT_HALF;
  if constexpr (std::is_same_v<T, Eigen::bfloat16> || std::is_same_v<T, c10::BFloat16>)
    return DT_BFLOAT16;
  if constexpr (std::is_integral_v<T>)
    return ToDataType({std::is_signed_v<T> ? PODLINK_INT : PODLINK_UINT, 8 * sizeof(T)});
  return DT_INVALID;
}

template <typename T>
struct DataTypeToEnum {
  static_assert(DataTypeOf<T>() != DT_INVALID, "no tensor has items of this type");
  static constexpr DataType value = DataTypeOf<T>();
  static constexpr DataType v() { return value; }
};

// The bytes of one item, or 0 for strings.
constexpr int DataTypeSize(DataType type) { return type == DT_STRING ? 0 : ToDType(type).bits / 8; }

inline std::string DataTypeString(DataType type) {
  switch (type) {
    case DT_INVALID:
      return "INVALID";
    case DT_BOOL:
      return "bool";
    case DT_HALF:
      return "half";
    case DT_FLOAT:
      return "float";
    case DT_DOUBLE:
      return "double";
    case DT_STRING:
      return "string";
    default:
      break;
  }
  constexpr const char *kFamilies[] = {"int", "uint", "float", "opaque", "bfloat", "complex"};
  constexpr const char *kFloat8s[] = {"e3m4",     "e4m3", "e4m3b11fnuz", "e4m3fn",
                                      "e4m3fnuz", "e5m2", "e5m2fnuz",    "e8m0fnu"};
  auto [kind, bits] = ToDType(type);
  if (kind <= PODLINK_COMPLEX) return kFamilies[kind] + std::to_string(bits);
  if (kind >= PODLINK_FLOAT8_E3M4 && kind <= PODLINK_FLOAT8_E8M0FNU && bits == 8)
    return std::string("float8_") + kFloat8s[kind - PODLINK_FLOAT8_E3M4];
  return "dtype(code " + std::to_string(kind) + ", " + std::to_string(bits) + " bits)";
}

}  // namespace podlink

#endif
