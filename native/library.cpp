// Registers our operators with a session of ONNX Runtime.

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "attention.h"
#include "convolution.h"
#include "half_matmul.h"
#include "matmul.h"

ort::Table ort::table;

namespace {

constexpr const char* kDomain = "mlserver_onnx_openvino";

template <typename Operator>
OrtStatus* create(const OrtCustomOp*, ort::Table, const OrtKernelInfo* info,
                  void** kernel) {
  Attributes attributes(info);
  Operator created(attributes);
  if (attributes.error()) {
    return attributes.error();
  }
  *kernel = malloc(sizeof created);
  if (!*kernel) {
    return ort::CreateStatus(ort::kFailure, "Failed to allocate an operator");
  }
  memcpy(*kernel, &created, sizeof created);
  return nullptr;
}

template <typename Operator>
OrtStatus* compute(void* kernel, OrtKernelContext* context) {
  Call call(context);
  static_cast<const Operator*>(kernel)->compute(call);
  return call.error();
}

int ordinary(const OrtCustomOp*, size_t) {
  return 0;
}

// Each operator's outputs are its result and its scratch memory.
template <typename Operator>
constexpr ort::CustomOp kDescription = {
    .version = ort::kVersion,
    .old_create = nullptr,
    .name = [](const OrtCustomOp*) { return Operator::kName; },
    .provider = [](const OrtCustomOp*) { return "CPUExecutionProvider"; },
    .input_type = [](const OrtCustomOp*,
                     size_t index) { return Operator::kInputs[index]; },
    .input_count =
        [](const OrtCustomOp*) {
          return sizeof Operator::kInputs / sizeof(ort::ElementType);
        },
    .output_type = [](const OrtCustomOp*,
                      size_t index) { return index ? ort::kUint8 : ort::kFloat; },
    .output_count = [](const OrtCustomOp*) -> size_t { return 2; },
    .old_compute = nullptr,
    .destroy = free,
    .input_kind = ordinary,
    .output_kind = ordinary,
    .input_memory = ordinary,
    .variadic = {},
    .create = create<Operator>,
    .compute = compute<Operator>,
    .infer_shapes = nullptr,
    .opset_range = {},
};

template <typename Operator>
OrtStatus* add_to(OrtCustomOpDomain* domain) {
  const void* description = &kDescription<Operator>;
  return ort::CustomOpDomain_Add(domain, static_cast<const OrtCustomOp*>(description));
}

// All sessions share one domain, as it has to outlive each of them.
OrtStatus* register_domain(OrtSessionOptions* options, const ort::ApiBase* base) {
  static OrtCustomOpDomain* shared = nullptr;
  if (!shared) {
    ort::table = base->get_api(ort::kVersion);
    OrtCustomOpDomain* domain = nullptr;
    OrtStatus* error = ort::CreateCustomOpDomain(kDomain, &domain);
    error = error ? error : add_to<MatMul>(domain);
    error = error ? error : add_to<HalfMatMul>(domain);
    error = error ? error : add_to<Attention>(domain);
    error = error ? error : add_to<Conv1d>(domain);
    if (error) {
      return error;
    }
    shared = domain;
  }
  return ort::AddCustomOpDomain(options, shared);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const ort::ApiBase* base) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&mutex);
  OrtStatus* error = register_domain(options, base);
  pthread_mutex_unlock(&mutex);
  return error;
}
