// Questions about where an array's items lie.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "plan.h"

namespace ferrule::call {

inline bool is_contiguous(const Value& value) {
  int64_t items = 1;
  for (int i = value.shape.rank - 1; i >= 0; --i) {
    const int64_t size = value.stored_size(i);
    if (size != 1 && value.strides[i] != items) return value.shape.empty();
    items *= size;
  }
  return true;
}

// Whether two indices may name one item: each axis must step over all the smaller ones.
inline bool may_overlap_itself(const Value& value) {
  if (value.shape.empty()) return false;
  for (int i = 0; i < value.shape.rank; ++i) {
    const int64_t step = std::abs(value.strides[i]);
    int64_t reach = 0;
    for (int j = 0; j < value.shape.rank; ++j) {
      const int64_t other = std::abs(value.strides[j]);
      if (j != i && other <= step) reach += other * (value.stored_size(j) - 1);
    }
    if (value.stored_size(i) > 1 && step <= reach) return true;
  }
  return false;
}

// The first byte, and the one after the last.
inline std::pair<uintptr_t, uintptr_t> extent(const Value& value) {
  const int64_t itemsize = dtype_row(value.dtype).itemsize;
  uintptr_t begin = reinterpret_cast<uintptr_t>(value.data), end = begin + itemsize;
  for (int i = 0; i < value.shape.rank; ++i) {
    const int64_t reach = value.strides[i] * (value.stored_size(i) - 1) * itemsize;
    (reach < 0 ? begin : end) += reach;
  }
  return {begin, end};
}

inline bool may_overlap(const Value& first, const Value& second) {
  if (first.shape.empty() || second.shape.empty()) return false;
  const auto a = extent(first), b = extent(second);
  return a.first < b.second && b.first < a.second;
}

// Arrays by their addresses. Lists have too many to compare each with each.
class Extents {
 public:
  void add(const Value& value) {
    if (!value.shape.empty()) sorted_.emplace_back(extent(value), &value);
  }
  void sort() { std::sort(sorted_.begin(), sorted_.end()); }

  // One other than `value` that it may overlap, or null. Where these overlap each other, that shows
  // at least for the first of them.
  const Value* overlapping(const Value& value) const {
    if (value.shape.empty()) return nullptr;
    const auto own = extent(value);
    auto next = std::partition_point(sorted_.begin(), sorted_.end(),
                                     [&](const auto& one) { return one.first.first < own.second; });
    if (next != sorted_.begin() && next[-1].second == &value) --next;
    return next != sorted_.begin() && next[-1].first.second > own.first ? next[-1].second : nullptr;
  }

 private:
  std::vector<std::pair<std::pair<uintptr_t, uintptr_t>, const Value*>> sorted_;
};

// Packs a byte per element in place, the first element in the lowest bits.
inline void pack_in_place(uint8_t* bytes, int64_t packed_count, int lanes) {
  const int bits = 8 / lanes;
  for (int64_t i = 0; i < packed_count; ++i) {
    unsigned packed = 0;
    for (int lane = 0; lane < lanes; ++lane) {
      packed |= (bytes[i * lanes + lane] & ((1u << bits) - 1)) << (lane * bits);
    }
    bytes[i] = static_cast<uint8_t>(packed);
  }
}

}  // namespace ferrule::call
