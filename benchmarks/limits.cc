// What the kernels are compared with: loops that move the same bytes on the same
// threads, and compute next to nothing. Each is the fastest that was found; streamed stores and
// other prefetches only slowed them. VECTOR_BYTES is the width of the instruction set in use.
#include <ferrule/kernel.h>

#include <algorithm>
#include <atomic>
#include <cstring>

namespace {

typedef uint8_t Bytes __attribute__((vector_size(VECTOR_BYTES)));
constexpr int64_t kWidth = VECTOR_BYTES, kLine = 64, kReadAhead = 1024;
std::atomic<bool> sink;

Bytes load(const char* from) {
  Bytes value;
  std::memcpy(&value, from, kWidth);
  return value;
}

void store(char* to, Bytes value) { std::memcpy(to, &value, kWidth); }

template <int Count>
void prefetch(const char* near) {
#pragma GCC unroll 16
  for (int offset = 0; offset < Count; offset += kLine) {
    __builtin_prefetch(near + kReadAhead + offset);
  }
}

// Memory delivers four streams faster than one.
void read(const char* wide, int64_t bytes) {
  constexpr int kStreams = 4;
  const int64_t part = bytes / kStreams;
  Bytes totals[kStreams] = {};
  for (int64_t at = 0; at < part; at += kLine) {
#pragma GCC unroll 16
    for (int k = 0; k < kStreams; ++k) {
      prefetch<kLine>(wide + k * part + at);
#pragma GCC unroll 16
      for (int i = 0; i < kLine; i += kWidth) totals[k] |= load(wide + k * part + at + i);
    }
  }
  const Bytes total = totals[0] | totals[1] | totals[2] | totals[3], zero{};
  sink.store(std::memcmp(&total, &zero, kWidth) != 0, std::memory_order_relaxed);
}

// Each result is the OR of some bytes that it stands for. `second` may be null.
template <int Ratio>
void narrow_by(const char* wide, int64_t count, char* first, char* second) {
  for (int64_t i = 0; i < count; i += kWidth) {
    Bytes narrow{};
#pragma GCC unroll 16
    for (int k = 0; k < Ratio; ++k) narrow |= load(wide + i * Ratio + k * kWidth);
    store(first + i, narrow);
    if (second) store(second + i, narrow);
  }
}

template <int Ratio>
void widen_by(const char* narrow, int64_t count, char* wide) {
  for (int64_t i = 0; i < count; i += kWidth) {
    const Bytes value = load(narrow + i);
    prefetch<kWidth>(narrow + i);
    prefetch<Ratio * kWidth>(wide + i * Ratio);
#pragma GCC unroll 16
    for (int k = 0; k < Ratio; ++k) store(wide + i * Ratio + k * kWidth, value);
  }
}

// Calls `body(first, bytes)` for whole pages of a bfloat16 array, as many to a thread as the
// kernels give it.
template <typename Body>
void for_each_range(const ferrule::Array& wide, const Body& body) {
  constexpr int64_t kPage = 4096, kGrain = 64;
  ferrule::parallel_for(2 * wide.size() / kPage, kGrain, [&](int64_t begin, int64_t end) {
    body(begin * kPage, (end - begin) * kPage);
  });
}

char* bytes_of(const ferrule::Array& array) { return static_cast<char*>(array.data()); }

void read_all(ferrule::Array bytes) {
  constexpr int64_t kPage = 4096, kGrain = 64;
  ferrule::parallel_for(bytes.size() / kPage, kGrain, [&](int64_t begin, int64_t end) {
    read(bytes_of(bytes) + begin * kPage, (end - begin) * kPage);
  });
}

void narrow_to(ferrule::Array x, bool reads_twice, ferrule::Array codes, char* second) {
  if (reads_twice) {
    for_each_range(x, [&](int64_t first, int64_t bytes) { read(bytes_of(x) + first, bytes); });
  }
  const int ratio = 2 * x.size() / codes.size();
  for_each_range(x, [&](int64_t first, int64_t bytes) {
    (ratio == 2 ? narrow_by<2> : narrow_by<4>)(bytes_of(x) + first, bytes / ratio,
                                               bytes_of(codes) + first / ratio,
                                               second ? second + first / ratio : nullptr);
  });
}

void narrow(ferrule::Array x, bool reads_twice, ferrule::Array codes) {
  narrow_to(x, reads_twice, codes, nullptr);
}

void narrow_twice(ferrule::Array x, bool reads_twice, ferrule::Array codes, ferrule::Array more) {
  narrow_to(x, reads_twice, codes, bytes_of(more));
}

void widen(ferrule::Array codes, ferrule::Array y) {
  const int ratio = 2 * y.size() / codes.size();
  for_each_range(y, [&](int64_t first, int64_t bytes) {
    (ratio == 2 ? widen_by<2> : widen_by<4>)(bytes_of(codes) + first / ratio, bytes / ratio,
                                             bytes_of(y) + first);
  });
}

}  // namespace

FERRULE_EXPORT(read_all, read_all);
FERRULE_EXPORT(narrow, narrow);
FERRULE_EXPORT(narrow_twice, narrow_twice);
FERRULE_EXPORT(widen, widen);
