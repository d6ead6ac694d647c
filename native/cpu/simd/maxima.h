// Largest magnitudes, taken on the integer bits before any widening.
#ifndef FERRULE_CPU_SIMD_MAXIMA_H_
#define FERRULE_CPU_SIMD_MAXIMA_H_

#include "steps.h"

namespace ferrule::cpu {
namespace {

// Writes the kBytes / kSize magnitudes of `keys` as floats, or with `Raise` the larger of each and
// what is there.
template <FloatType T, bool Raise>
FERRULE_INLINE void store_maxima(float* to, typename Bits<T>::Signed keys) {
  const auto put = [](float* at, I32 value) {
    store(at, Raise ? max(value, load<I32>(at)) : value);
  };
  if constexpr (T == FloatType::kFloat32) {
    put(to, Bits<T>::magnitude(keys));
  } else {
    const Pair values = widen<T>(Bits<T>::magnitude(keys));
    put(to, (I32)values.low);
    put(to + kFloats, (I32)values.high);
  }
}

// Each element takes the larger of itself and its partner at distance `Distance`, and so on down.
template <int Distance>
struct Partner {
  static constexpr int source(int i, int) { return i ^ Distance; }
};

template <int Distance, typename V>
FERRULE_INLINE V spread_max(V value) {
  if constexpr (Distance == 0) {
    return value;
  } else {
    const V partner = shuffle<Partner<Distance>, ScalarOf<V>>(value, value);
    return spread_max<Distance / 2>(max(value, partner));
  }
}

template <FloatType T>
float amax(const void* x, int64_t count) {
  using B = Bits<T>;
  using V = typename B::Signed;
  const V keys = reduce<V>(
      x, count * B::kSize, [](V raw) { return B::key(raw); }, [](V a, V b) { return max(a, b); });
  float result[kChunk];
  store_maxima<T, false>(result, spread_max<kCount<V> / 2>(keys));
  return result[0];
}

template <typename T, typename V>
FERRULE_INLINE V zip_max(V a, V b) {
  return max(zip_low<T>(a, b), zip_high<T>(a, b));
}

// One lane's worth of keys: 8 blocks of a 16-bit type, or 4 of float32. The reduction transposes,
// so that no step works on a single block.
template <FloatType T, int Block>
FERRULE_INLINE auto lane_of_maxima(const char* x) {
  using B = Bits<T>;
  using V = typename B::Signed;
  constexpr int kBlockBytes = Block * B::kSize;
  const auto block = [&](int index) {
    const char* from = x + index * kBlockBytes;
    V keys = B::key(load<V>(from));
    FERRULE_UNROLL
    for (int at = kBytes; at < kBlockBytes; at += kBytes) {
      keys = max(keys, B::key(load<V>(from + at)));
    }
    return keys;
  };
  const auto two = [&](int i) { return zip_max<typename B::Scalar>(block(i), block(i + 1)); };
  V keys;
  if constexpr (kBlockBytes < kBytes) {
    // Each vector holds two blocks: the even ones end up in lanes 0 and 1, the odd in 2 and 3.
    const auto both = [&](int index) { return B::key(load<V>(x + index * kBytes)); };
    keys = zip_max<int32_t>(zip_max<int16_t>(both(0), both(1)), zip_max<int16_t>(both(2), both(3)));
    return zip_max<int16_t>(max(lane(keys, 0), lane(keys, 1)), max(lane(keys, 2), lane(keys, 3)));
  } else {
    if constexpr (T == FloatType::kFloat32) {
      keys = zip_max<int64_t>(two(0), two(2));
    } else {
      keys = zip_max<int64_t>(zip_max<int32_t>(two(0), two(2)), zip_max<int32_t>(two(4), two(6)));
    }
    auto result = lane(keys, 0);
    FERRULE_UNROLL
    for (int i = 1; i < kLanes; ++i) result = max(result, lane(keys, i));
    return result;
  }
}

template <FloatType T, int Block>
void block_maxima_of(const void* x, int64_t count, float* maxima) {
  using B = Bits<T>;
  constexpr int kBlocks = 16 / B::kSize, kStep = kBlocks * Block;
  // Keys wait here, because a vector load straight after narrower stores would stall.
  constexpr int kBatch = 256;
  alignas(kBytes) typename B::Scalar keys[kBatch + kChunk];
  const int64_t whole = count / kStep * kStep;
  for (int64_t first = 0; first < whole; first += kBatch * Block) {
    const int64_t end = min(whole, first + kBatch * Block);
    int done = 0;
    for (int64_t i = first; i < end; i += kStep, done += kBlocks) {
      store(keys + done, lane_of_maxima<T, Block>(bytes_after(x, i * B::kSize)));
    }
    store(keys + done, typename B::Signed{});
    for (int i = 0; i < done; i += kBytes / B::kSize) {
      store_maxima<T, false>(maxima + first / Block + i, load<typename B::Signed>(keys + i));
    }
  }
  for (int64_t i = whole; i < count; i += Block) {
    maxima[i / Block] = amax<T>(bytes_after(x, i * B::kSize), min<int64_t>(Block, count - i));
  }
}

template <FloatType T>
void block_maxima(const void* x, int64_t count, int block, float* maxima) {
  if (block == 16) return block_maxima_of<T, 16>(x, count, maxima);
  if (block == 32) return block_maxima_of<T, 32>(x, count, maxima);

  block_maxima_of<T, 128>(x, count, maxima);
}

template <FloatType T>
void column_maxima(const Source& source, float* maxima) {
  const auto [x, pitch, rows, count, later] = source;
  using B = Bits<T>;
  using V = typename B::Signed;
  constexpr int kAbreast = 4;
  const int64_t bytes = count * B::kSize;
  int64_t at = 0;
  for (; at + kAbreast * kBytes <= bytes; at += kAbreast * kBytes) {
    V keys[kAbreast] = {};
    for (int64_t row = 0; row < rows; ++row) {
      const char* from = bytes_after(x, row * pitch + at);
      if (later.address) prefetch<kAbreast * kBytes>(later, row, at);
      FERRULE_UNROLL
      for (int i = 0; i < kAbreast; ++i) keys[i] = max(keys[i], B::key(load<V>(from + i * kBytes)));
    }
    FERRULE_UNROLL
    for (int i = 0; i < kAbreast; ++i) {
      store_maxima<T, true>(maxima + (at + i * kBytes) / B::kSize, keys[i]);
    }
  }
  for (; at < bytes; at += kBytes) {
    V keys{};
    for (int64_t row = 0; row < rows; ++row) {
      const char* from = bytes_after(x, row * pitch + at);
      keys = max(keys, B::key(load_up_to<V>(from, bytes - at)));
    }
    store_maxima<T, true>(maxima + at / B::kSize, keys);
  }
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_MAXIMA_H_
