// A torch without CUDA refuses any tensor that claims to be on it, for want of a device guard.
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

// Says that device 0 is always the current one. Streams are pretended in Python.
struct OnlyDevice final : c10::impl::DeviceGuardImplInterface {
  static c10::Device device() { return {c10::kCUDA, 0}; }
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, device()); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return device(); }
  c10::Device exchangeDevice(c10::Device) const override { return device(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const override { return stream(); }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, OnlyDevice);
