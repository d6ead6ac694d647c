// Moves codes: nibbles, copies and transposes.
#ifndef FERRULE_CPU_SIMD_BYTES_H_
#define FERRULE_CPU_SIMD_BYTES_H_

#include "intrinsics.h"

namespace ferrule::cpu {
namespace {

// For rows of a few lines, where memcpy spends much of its time on choosing a method.
FERRULE_INLINE void copy_row(const char* from, int64_t bytes, char* to) {
  if (bytes < kBytes) {
    std::memcpy(to, from, bytes);
    return;
  }
  for (int64_t at = 0; at < bytes - kBytes; at += kBytes) store(to + at, load<U8>(from + at));
  store(to + bytes - kBytes, load<U8>(from + bytes - kBytes));
}

inline void copy(const Source& bytes, Target to) {
  const Source from = bytes;
  for (int64_t row = 0; row < from.rows; ++row) {
    copy_row(from.data + row * from.pitch, from.count, to.data + row * to.pitch);
  }
}

inline void pack_columns(const Source& codes, Target to) {
  const Source from = codes;
  for (int64_t row = 0; row < from.rows; ++row, to.data += to.pitch) {
    for (int64_t i = 0; i < from.count; i += kBytes) {
      const HalfBytes packed = pack_nibbles<false>(load<U8>(from.data + row * from.pitch + i));
      if (__builtin_expect(i + kBytes <= from.count, 1)) {
        store(to.data + i / 2, packed);
      } else {
        const HalfBytes last = packed;
        std::memcpy(to.data + i / 2, &last, (from.count - i) / 2);
      }
    }
  }
}

inline void pack_rows(const Source& codes, Target to) {
  const Source from = codes;
  for (int64_t row = 0; row < from.rows; row += 2, to.data += to.pitch) {
    const char* const even = from.data + row * from.pitch;
    for (int64_t i = 0; i < from.count; i += kBytes) {
      store(to.data + i, load<U16>(even + i) | load<U16>(even + from.pitch + i) << 4);
    }
  }
}

// Transposes kBytes rows of 16 bytes. Its 16 vectors would fill AVX2's registers, so the first of
// the four rounds of zips is done while loading, and the two halves go on separately.
template <int Half>
FERRULE_INLINE void transpose_half(const char* from, int64_t pitch, char* to) {
  U8 rows[8];
  FERRULE_UNROLL
  for (int i = 0; i < 8; ++i) {
    const U8 even = load_lanes(from + 2 * i * pitch, 16 * pitch);
    const U8 odd = load_lanes(from + (2 * i + 1) * pitch, 16 * pitch);
    rows[i] = Half ? zip_high<uint8_t>(even, odd) : zip_low<uint8_t>(even, odd);
  }
  transpose_lanes<uint16_t>(rows);
  FERRULE_UNROLL
  for (int i = 0; i < 8; ++i) store(to + (8 * Half + i) * kMaxTransposeRows, rows[i]);
}

inline void transpose(const Source& bytes, Target to, bool streamed) {
  const auto [from, pitch, rows, columns, later] = bytes;
  // Whole lines gather here, since rows of `to` may all fall in one set of the cache.
  alignas(kLine) char lines[16][kMaxTransposeRows];
  streamed &= (reinterpret_cast<uintptr_t>(to.data) | to.pitch | rows) % kLine == 0;
  for (int64_t column = 0; column < columns; column += 16) {
    for (int64_t row = 0; row < rows; row += kBytes) {
      transpose_half<0>(from + row * pitch + column, pitch, &lines[0][0] + row);
      transpose_half<1>(from + row * pitch + column, pitch, &lines[0][0] + row);
    }
    const int64_t count = min<int64_t>(16, columns - column);
    for (int64_t i = 0; i < count; ++i) {
      char* const line = to.data + (column + i) * to.pitch;
      if (!streamed) {
        copy_row(lines[i], rows, line);
        continue;
      }
      for (int64_t at = 0; at < rows; at += kBytes) stream(line + at, load<U8>(&lines[i][at]));
    }
  }
  if (streamed) fence();
}

// Writes a few rows of `to` at a time, a whole line of each.
template <typename T>
void transpose_values(const Source& values, Target to) {
  constexpr int kSide = 16 / sizeof(T), kRows = kBytes / sizeof(T);
  const auto [from, pitch, rows, columns, later] = values;
  for (int64_t column = 0; column < columns; column += kSide) {
    for (int64_t row = 0; row < rows; row += kRows) {
      U8 square[kSide];
      FERRULE_UNROLL
      for (int i = 0; i < kSide; ++i) {
        square[i] = load_lanes(from + (row + i) * pitch + column * sizeof(T), kSide * pitch);
      }
      transpose_lanes<T>(square);
      char* const first = to.data + column * to.pitch + row * sizeof(T);
      if (__builtin_expect(row + kRows <= rows && column + kSide <= columns, 1)) {
        FERRULE_UNROLL
        for (int i = 0; i < kSide; ++i) {
          prefetch<kLine>(first + i * to.pitch, kSide * to.pitch);
          store(first + i * to.pitch, square[i]);
        }
        continue;
      }
      U8 ragged[kSide];
      FERRULE_UNROLL
      for (int i = 0; i < kSide; ++i) ragged[i] = square[i];
      for (int i = 0; i < min<int64_t>(kSide, columns - column); ++i) {
        std::memcpy(first + i * to.pitch, &ragged[i], min<int64_t>(kRows, rows - row) * sizeof(T));
      }
    }
  }
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_BYTES_H_
