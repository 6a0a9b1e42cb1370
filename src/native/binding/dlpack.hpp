// The parts of DLPack's binary interface, version 1, through which torch's tensors are read.
#pragma once

#include <cstdint>

namespace relive::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr int32_t kCpu = 1, kPinnedCpu = 3;

enum TypeCode : uint8_t { kBfloat = 4, kBool = 6 };

// A capsule named "dltensor" begins with one of these.
struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t axes;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // in elements. Null stands for C order
  uint64_t byte_offset;
};

// The table that a tensor's type offers as `__dlpack_c_exchange_api__`.
struct ExchangeApi {
  uint32_t major, minor;
  void* previous_version;
  void* allocate;
  void* export_managed;
  void* import_managed;
  // Describes a tensor without sharing its ownership, or sets a Python error and returns -1.
  int (*describe)(void* object, Tensor* out);
};

}  // namespace relive::dlpack
