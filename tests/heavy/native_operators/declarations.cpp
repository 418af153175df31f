// This compiles only if native/ort_api.h agrees with ONNX Runtime's own header.

#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort_api.h"

// We have an enumeration of our own for the error codes.
template <typename Ours>
using Theirs =
    std::conditional_t<std::is_same_v<Ours, ort::ErrorCode>, OrtErrorCode, Ours>;

template <typename Entry, size_t Index, typename Result, typename... Arguments>
constexpr bool matches(ort::Function<Index, Result, Arguments...>, size_t offset) {
  return offset == Index * sizeof(void*) &&
         std::is_convertible_v<Entry, Result (*)(Theirs<Arguments>...)>;
}

#define ENTRY(name) \
  static_assert(matches<decltype(OrtApi::name)>(ort::name, offsetof(OrtApi, name)))
#define FIELD(ours, theirs) \
  static_assert(offsetof(ort::CustomOp, ours) == offsetof(OrtCustomOp, theirs))
#define VALUE(ours, theirs) \
  static_assert(static_cast<int>(ours) == static_cast<int>(theirs))

ENTRY(CreateStatus);
ENTRY(CreateCustomOpDomain);
ENTRY(CustomOpDomain_Add);
ENTRY(AddCustomOpDomain);
ENTRY(GetTensorMutableData);
ENTRY(GetDimensionsCount);
ENTRY(GetDimensions);
ENTRY(GetTensorTypeAndShape);
ENTRY(KernelInfoGetAttribute_float);
ENTRY(KernelInfoGetAttribute_int64);
ENTRY(KernelContext_GetInput);
ENTRY(KernelContext_GetOutput);
ENTRY(ReleaseTensorTypeAndShapeInfo);
ENTRY(KernelContext_ParallelFor);

FIELD(version, version);
FIELD(name, GetName);
FIELD(provider, GetExecutionProviderType);
FIELD(input_type, GetInputType);
FIELD(input_count, GetInputTypeCount);
FIELD(output_type, GetOutputType);
FIELD(output_count, GetOutputTypeCount);
FIELD(destroy, KernelDestroy);
FIELD(input_kind, GetInputCharacteristic);
FIELD(output_kind, GetOutputCharacteristic);
FIELD(input_memory, GetInputMemoryType);
FIELD(create, CreateKernelV2);
FIELD(compute, KernelComputeV2);
FIELD(infer_shapes, InferOutputShapeFn);
FIELD(opset_range, GetStartVersion);
static_assert(offsetof(ort::ApiBase, get_api) == offsetof(OrtApiBase, GetApi));

VALUE(ort::kFailure, ORT_FAIL);
VALUE(ort::kInvalidArgument, ORT_INVALID_ARGUMENT);
VALUE(ort::kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
VALUE(ort::kUint8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
VALUE(ort::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
VALUE(ort::kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
VALUE(0, INPUT_OUTPUT_REQUIRED);
VALUE(0, OrtMemTypeDefault);
