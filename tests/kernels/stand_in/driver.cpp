// A libcuda.so.1 with two devices that runs launches on the CPU and prints them, so that the real
// cuda-core can be driven without a GPU. Device n's context is the number n + 1.
#include <dlfcn.h>

#include <cstdint>

#include "grid.h"

namespace {

constexpr int kInvalidValue = 1, kInvalidContext = 201, kNotFound = 500, kNotSupported = 801;
thread_local intptr_t current_context;

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  intptr_t stream;
};

template <typename T>
int give(T* out, T value) {
  *out = value;
  return 0;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuDeviceGetCount(int* count) { return give(count, 2); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  return give(context, intptr_t(device + 1));
}
int cuDevicePrimaryCtxRelease(int) { return 0; }
int cuCtxGetCurrent(intptr_t* context) { return give(context, current_context); }
int cuCtxSetCurrent(intptr_t context) { return give(&current_context, context); }
int cuCtxGetDevice(int* device) {
  return current_context ? give(device, int(current_context - 1)) : kInvalidContext;
}
int cuGetExportTable() { return kNotSupported; }  // NVRTC looks for a cache there.
int cuGetErrorName(int, const char** name) { return give(name, "CUDA_ERROR"); }
int cuGetErrorString(int, const char** text) { return give(text, "refused by the stand-in"); }

int cuLibraryLoadData(const void** library, const void* code) {
  return std::memcmp(code, "\177ELF", 4) ? kInvalidValue : give(library, code);
}
int cuLibraryUnload(const void*) { return 0; }
int cuLibraryGetKernel(const grid::Entry** kernel, const void*, const char* name) {
  return find_entry(name) ? give(kernel, find_entry(name)) : kNotFound;
}

int cuLaunchKernelEx(const LaunchConfig* config, const grid::Entry* kernel, void** arguments) {
  if (!current_context) return kInvalidContext;
  if (config->block[0] != THREADS) return kInvalidValue;
  std::printf("launch on device %d, stream %ld\n", int(current_context - 1), long(config->stream));
  std::fflush(stdout);
  kernel->launch(config->grid[0], arguments);
  return 0;
}

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  // cuda-core insists that every function exists, even those that it will not call.
  if (!*function) *function = reinterpret_cast<void*>(+[] { return kNotSupported; });
  if (status) *status = 0;
  return 0;
}
}
