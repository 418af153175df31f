// What an operator gets from ONNX Runtime: attributes, tensors and threads.

#pragma once

#include "ort_api.h"

constexpr size_t kMaxRank = 4;
constexpr int64_t kCacheLine = 64;

constexpr int64_t smaller(int64_t a, int64_t b) {
  return a < b ? a : b;
}

constexpr int64_t larger(int64_t a, int64_t b) {
  return a > b ? a : b;
}

constexpr int64_t divide_up(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

constexpr int64_t round_up(int64_t count, int64_t size) {
  return divide_up(count, size) * size;
}

// Keeps the first error, so that a series of steps needs only one check at its end.
class Outcome {
 public:
  OrtStatus* error() const {
    return error_;
  }

  // Returns whether everything so far has succeeded.
  bool require(bool condition, const char* message) {
    if (!condition && !error_) {
      error_ = ort::CreateStatus(ort::kInvalidArgument, message);
    }
    return !error_;
  }

 protected:
  template <typename Function, typename... Arguments>
  void attempt(Function function, Arguments... arguments) {
    if (!error_) {
      error_ = function(arguments...);
    }
  }

 private:
  OrtStatus* error_ = nullptr;
};

// The attributes of a node. Each is required.
class Attributes : public Outcome {
 public:
  explicit Attributes(const OrtKernelInfo* info) : info_(info) {}

  int64_t integer(const char* name) {
    int64_t value = 0;
    attempt(ort::KernelInfoGetAttribute_int64, info_, name, &value);
    return value;
  }

  float real(const char* name) {
    float value = 0;
    attempt(ort::KernelInfoGetAttribute_float, info_, name, &value);
    return value;
  }

 private:
  const OrtKernelInfo* info_;
};

struct Shape {
  size_t rank;
  int64_t sizes[kMaxRank];

  int64_t last() const {
    return rank ? sizes[rank - 1] : 0;
  }

  // The number of rows, if all axes but the last are taken as one.
  int64_t rows() const {
    int64_t count = 1;
    for (size_t axis = 0; axis + 1 < rank; axis++) {
      count *= sizes[axis];
    }
    return count;
  }

  Shape with_last(int64_t size) const {
    Shape changed = *this;
    changed.sizes[rank - 1] = size;
    return changed;
  }

  bool operator==(const Shape&) const = default;
};

template <typename Element>
struct Tensor {
  Element* data;
  Shape shape;
};

// One run of an operator. ONNX Runtime has checked the tensors' types, but no shape.
class Call : public Outcome {
 public:
  explicit Call(OrtKernelContext* context) : context_(context) {}

  template <typename Element>
  Tensor<Element> input(size_t index) {
    const OrtValue* value = nullptr;
    OrtTensorTypeAndShapeInfo* info = nullptr;
    Shape shape = {};
    attempt(ort::KernelContext_GetInput, context_, index, &value);
    attempt(ort::GetTensorTypeAndShape, value, &info);
    attempt(ort::GetDimensionsCount, info, &shape.rank);
    require(shape.rank <= kMaxRank, "expected no input with more than 4 axes");
    attempt(ort::GetDimensions, info, shape.sizes, shape.rank);
    if (info) {
      ort::ReleaseTensorTypeAndShapeInfo(info);
    }
    Element* data = data_of<Element>(const_cast<OrtValue*>(value));
    return {data, error() ? Shape{} : shape};
  }

  template <typename Element>
  Element* output(size_t index, const Shape& shape) {
    OrtValue* value = nullptr;
    attempt(ort::KernelContext_GetOutput, context_, index, shape.sizes, shape.rank,
            &value);
    return data_of<Element>(value);
  }

  // Returns memory for this run. It is the operator's second output, which no node
  // reads. So ONNX Runtime's arena provides it, and no run allocates.
  uint8_t* scratch(int64_t bytes) {
    return output<uint8_t>(1, {1, {bytes}});
  }

  // Calls `work` with each index below `count`, on the session's threads.
  template <typename Work>
  void parallel_for(int64_t count, Work work) {
    void (*run)(void*, size_t) = [](void* closure, size_t index) {
      (*static_cast<Work*>(closure))(static_cast<int64_t>(index));
    };
    attempt(ort::KernelContext_ParallelFor, context_, run, count, 0, &work);
  }

 private:
  template <typename Element>
  Element* data_of(OrtValue* value) {
    void* data = nullptr;
    attempt(ort::GetTensorMutableData, value, &data);
    return static_cast<Element*>(data);
  }

  OrtKernelContext* context_;
};

// Calls `work.operator()<count>()`, so that a tile's loops are unrolled for each size.
template <int Most, typename Work>
void with_constant(int64_t count, Work work) {
  if (count == Most) {
    work.template operator()<Most>();
  } else if constexpr (Most > 1) {
    with_constant<Most - 1>(count, work);
  }
}
