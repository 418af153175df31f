// Declares the few parts of ONNX Runtime's C API that this library calls.
//
// No wheel of ONNX Runtime has its header. Its API is a table of functions that only
// ever grows, so an index in it stays valid. `make verify-native` compares these
// declarations with the header.

#pragma once

#include <stddef.h>
#include <stdint.h>

struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace ort {

// This is the first version in which an operator can use the session's threads.
constexpr uint32_t kVersion = 17;

enum ErrorCode : int { kFailure = 1, kInvalidArgument = 2 };
enum ElementType : int { kFloat = 1, kUint8 = 2, kInt32 = 6, kFloat16 = 10 };

using Table = void* const*;

struct ApiBase {
  Table (*get_api)(uint32_t version);
};

// The library sets this when it is registered with a session.
extern Table table;

// One entry of the table.
template <size_t Index, typename Result, typename... Arguments>
struct Function {
  static constexpr size_t kIndex = Index;

  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(table[Index])(arguments...);
  }
};

// Most entries return null, or an error that the caller must pass on.
template <size_t Index, typename... Arguments>
using Checked = Function<Index, OrtStatus*, Arguments...>;

constexpr Checked<0, ErrorCode, const char*> CreateStatus;
constexpr Checked<26, const char*, OrtCustomOpDomain**> CreateCustomOpDomain;
constexpr Checked<27, OrtCustomOpDomain*, const OrtCustomOp*> CustomOpDomain_Add;
constexpr Checked<28, OrtSessionOptions*, OrtCustomOpDomain*> AddCustomOpDomain;
constexpr Checked<51, OrtValue*, void**> GetTensorMutableData;
constexpr Checked<61, const OrtTensorTypeAndShapeInfo*, size_t*> GetDimensionsCount;
constexpr Checked<62, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t> GetDimensions;
constexpr Checked<65, const OrtValue*, OrtTensorTypeAndShapeInfo**>
    GetTensorTypeAndShape;
constexpr Checked<85, const OrtKernelInfo*, const char*, float*>
    KernelInfoGetAttribute_float;
constexpr Checked<86, const OrtKernelInfo*, const char*, int64_t*>
    KernelInfoGetAttribute_int64;
constexpr Checked<90, const OrtKernelContext*, size_t, const OrtValue**>
    KernelContext_GetInput;
constexpr Checked<91, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**>
    KernelContext_GetOutput;
constexpr Function<99, void, OrtTensorTypeAndShapeInfo*> ReleaseTensorTypeAndShapeInfo;
constexpr Checked<274, const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t,
                  void*>
    KernelContext_ParallelFor;

// ONNX Runtime learns all about an operator through these callbacks. It calls none of
// those that we leave null.
struct CustomOp {
  uint32_t version;
  void* old_create;
  const char* (*name)(const OrtCustomOp*);
  const char* (*provider)(const OrtCustomOp*);
  ElementType (*input_type)(const OrtCustomOp*, size_t);
  size_t (*input_count)(const OrtCustomOp*);
  ElementType (*output_type)(const OrtCustomOp*, size_t);
  size_t (*output_count)(const OrtCustomOp*);
  void* old_compute;
  void (*destroy)(void* kernel);
  // For each of these three, 0 is the ordinary case: required, and in main memory.
  int (*input_kind)(const OrtCustomOp*, size_t);
  int (*output_kind)(const OrtCustomOp*, size_t);
  int (*input_memory)(const OrtCustomOp*, size_t);
  void* variadic[4];
  OrtStatus* (*create)(const OrtCustomOp*, Table, const OrtKernelInfo*, void** kernel);
  OrtStatus* (*compute)(void* kernel, OrtKernelContext*);
  void* infer_shapes;
  void* opset_range[2];
};

}  // namespace ort
