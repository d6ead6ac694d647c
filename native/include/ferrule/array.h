// Views of a kernel's arrays. They borrow the memory, and are valid until the kernel returns.
#ifndef FERRULE_ARRAY_H_
#define FERRULE_ARRAY_H_

#include <ferrule/element.h>
#include <tvm/ffi/extra/c_env_api.h>

namespace ferrule {

inline constexpr int kMaxRank = 8;

// The caller's stream on `device`: a cudaStream_t for CUDA.
inline void* stream(DLDevice device) {
  return TVMFFIEnvGetStream(device.device_type, device.device_id);
}

template <typename T>
class View;

// An array of any type. It holds its shape by value, so a CUDA kernel can take one as an argument.
// Sizes and strides count stored elements: a 4-bit array has half its logical last axis.
class Array {
 public:
  explicit Array(const DLTensor& tensor)
      : data_(static_cast<char*>(tensor.data) + tensor.byte_offset),
        dtype_(tensor.dtype),
        device_(tensor.device),
        rank_(tensor.ndim) {
    if (rank_ < 0 || rank_ > kMaxRank) {
      throw Exception(FERRULE_ERROR(kInvalidArgument, "rank ", rank_, " is above ", kMaxRank));
    }
    for (int axis = rank_ - 1; axis >= 0; --axis) {
      shape_[axis] = tensor.shape[axis];
      strides_[axis] = tensor.strides ? tensor.strides[axis] : size_;
      contiguous_ &= shape_[axis] == 1 || strides_[axis] == size_;
      size_ *= shape_[axis];
      if (axis < rank_ - 1) rows_ *= shape_[axis];
    }
    contiguous_ |= size_ == 0;
  }

  FERRULE_HOST_DEVICE void* data() const { return data_; }
  FERRULE_HOST_DEVICE DLDataType dtype() const { return dtype_; }
  FERRULE_HOST_DEVICE DLDevice device() const { return device_; }
  void* stream() const { return ferrule::stream(device_); }

  FERRULE_HOST_DEVICE int rank() const { return rank_; }
  FERRULE_HOST_DEVICE int64_t size() const { return size_; }
  // A negative axis counts from the end.
  FERRULE_HOST_DEVICE int64_t dim(int axis) const { return shape_[wrap(axis)]; }
  FERRULE_HOST_DEVICE int64_t stride(int axis) const { return strides_[wrap(axis)]; }
  // Always true unless the signature says `strided`.
  FERRULE_HOST_DEVICE bool contiguous() const { return contiguous_; }

  // The array as a matrix, as for `[..., n]`: all leading axes together, then the last.
  FERRULE_HOST_DEVICE int64_t rows() const { return rows_; }
  FERRULE_HOST_DEVICE int64_t cols() const { return rank_ ? shape_[rank_ - 1] : 1; }

  // Throws an Exception unless the elements are T. uint8_t also reads the codes of FP8, FP6 and
  // packed 4-bit types.
  template <typename T>
  View<T> view(Location where = Location::current()) const {
    const bool codes =
        dtype_.bits * dtype_.lanes <= 8 && (dtype_.code >= kDLFloat8_e3m4 || dtype_.bits < 8);
    if (!is<T>(dtype_) && !(codes && std::is_same_v<const T, const uint8_t>)) {
      throw Exception(
          {Code::kInvalidArgument,
           "the C++ code expects " + dtype_name(dtype_of<T>()) + ", but got " + dtype_name(dtype_),
           where});
    }
    return View<T>(*this);
  }

 protected:
  // The offset of position `index`, in row-major order, among the first `axes` axes.
  FERRULE_HOST_DEVICE int64_t offset(int64_t index, int axes) const {
    int64_t total = 0;
    for (int axis = axes - 1; axis >= 0; --axis) {
      total += index % shape_[axis] * strides_[axis];
      index /= shape_[axis];
    }
    return total;
  }

 private:
  FERRULE_HOST_DEVICE int wrap(int axis) const { return axis < 0 ? axis + rank_ : axis; }

  void* data_;
  DLDataType dtype_;
  DLDevice device_;
  int rank_;
  bool contiguous_ = true;
  int64_t size_ = 1;
  int64_t rows_ = 1;
  int64_t shape_[kMaxRank] = {};
  int64_t strides_[kMaxRank] = {};
};

// An array of T; make T const for an input. Indexing follows the strides and checks no bounds.
template <typename T>
class View : public Array {
 public:
  using Element = T;

  FERRULE_HOST_DEVICE T* data() const { return static_cast<T*>(Array::data()); }

  // The first element of one of rows(). The next is stride(-1) further: 1 unless `strided`.
  FERRULE_HOST_DEVICE T* row(int64_t index) const {
    return data() + (contiguous() ? index * cols() : offset(index, rank() - 1));
  }

  // One of size() elements, in row-major order.
  FERRULE_HOST_DEVICE T& operator[](int64_t index) const {
    return data()[contiguous() ? index : offset(index, rank())];
  }

  // One index for each axis.
  template <typename... Indices>
  FERRULE_HOST_DEVICE T& operator()(Indices... indices) const {
    int64_t total = 0;
    [[maybe_unused]] int axis = 0;
    ((total += static_cast<int64_t>(indices) * stride(axis++)), ...);
    return data()[total];
  }

 private:
  friend class Array;
  explicit View(const Array& array) : Array(array) {}
};

}  // namespace ferrule

#endif  // FERRULE_ARRAY_H_
