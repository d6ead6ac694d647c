#include "tile_decoder.h"

namespace ferrule::cpu {
namespace {

struct DecodeScratch {
  Buffer<char> scales;
  Buffer<float> scale_values, repeated;
  FactorScratch factors;
};

thread_local DecodeScratch decode_scratch;

}  // namespace

TileDecoder::TileDecoder(const Primitives& loops, const Scaling& scaling, const Storage& storage,
                         const Array& data, const Array& scales)
    : loops_(loops),
      scaling_(scaling),
      storage_(storage),
      data_(data),
      scales_(scales),
      per_byte_(codes_per_byte(scaling.element)),
      matrix_{data.rows, data.columns * per_byte_} {
  if (scaling.has_blocks) grid_ = ScaleGrid(loops, storage, matrix_, scales);
}

bool TileDecoder::has_tuned_cells() const {
  const auto fits = [](int64_t extent) { return extent == kWhole || kLargestBlock % extent == 0; };
  const auto [rows, columns] = storage_.cell;
  return fits(rows) && fits(columns) && (columns <= 1 ? rows != columns || !rows : columns >= 16);
}

Source TileDecoder::codes(const Rectangle& tile, int64_t ahead) const {
  Source codes =
      source_of(place(data_, tile.row, tile.column / per_byte_), tile.rows, tile.columns);
  codes.prefetch = prefetch_ahead(codes, ahead);
  return codes;
}

Source TileDecoder::scale_bytes(const Rectangle& tile) const {
  const Rectangle cells = cells_of(tile, storage_.cell);
  if (!storage_.swizzled) {
    const int64_t pitch = align(grid_.cells().columns, storage_.padding.columns);
    return source_of({scales_.data + cells.row * pitch + cells.column, pitch}, cells.rows,
                     cells.columns);
  }
  char* const read = grid_.take_scratch(decode_scratch.scales, cells);
  grid_.read(cells, read);
  return source_of({read, cells.columns}, cells.rows, cells.columns);
}

void TileDecoder::decode(const Rectangle& tile, FloatType type, Target y, int64_t ahead) const {
  if (!has_tuned_cells()) return decode_by_rows(tile, type, y);
  const Source all = codes(tile, ahead);
  const bool contiguous =
      tile.columns == matrix_.columns && y.pitch == tile.columns * bytes_of(type);
  for_each_scaled_run(tile, fast_path_for(type), contiguous,
                      [&](int64_t first, int64_t rows, int64_t count, const Factors& factors) {
                        loops_.typed[static_cast<int>(type)].decode(
                            part_of(all, first, rows, count), coding(factors), below(y, first));
                      });
}

void TileDecoder::decode_unscaled(const Rectangle& tile, FloatType type, Target y,
                                  int64_t ahead) const {
  const float one[kSlack] = {1};
  const Factors factors = decode_scratch.factors.prepare(fast_path_for(type), scaling_.element,
                                                         {kWhole, kWhole}, one, 1);
  loops_.typed[static_cast<int>(type)].decode(codes(tile, ahead), coding(factors), y);
}

// For float32 scales of any other block, which are repeated for each element of a row.
void TileDecoder::decode_by_rows(const Rectangle& tile, FloatType type, Target y) const {
  DecodeScratch& scratch = decode_scratch;
  const auto [height, width] = storage_.cell;
  const int64_t left = tile.column / width, across = cdiv(tile.column + tile.columns, width) - left;
  float* const factors = scratch.repeated.take(tile.columns);
  for (int64_t i = 0; i < tile.rows; ++i) {
    if (i == 0 || (tile.row + i) % height == 0) {
      const Rectangle cells{(tile.row + i) / height, left, 1, across};
      char* const scales = grid_.take_scratch(scratch.scales, cells);
      grid_.read(cells, scales);
      float* const values = scratch.scale_values.take(across);
      loops_.scale_factors(scaling_, scales, across, values);
      loops_.repeat(values, width, tile.column - left * width, tile.columns, factors);
    }
    loops_.typed[static_cast<int>(type)].decode(
        codes(tile.strip(i, 1), 0), coding({factors, FastPath::kNone, {}, {}, kPerElement, 0}),
        below(y, i));
  }
}

Prepare TileDecoder::fast_path_for(FloatType type) const {
  return type == FloatType::kBFloat16 ? loops_.prepare_decoding : nullptr;
}

Factors TileDecoder::factors_of(const Rectangle& tile, Prepare fast_path) const {
  DecodeScratch& scratch = decode_scratch;
  const Rectangle cells = cells_of(tile, storage_.cell);
  float* const values = scratch.scale_values.take(cells.size());
  if (scaling_.has_blocks) {
    char* const scales = grid_.take_scratch(scratch.scales, cells);
    grid_.read(cells, scales);
    loops_.scale_factors(scaling_, scales, cells.size(), values);
  } else {
    values[0] = has_one_scale(scaling_) ? *floats(scales_) : 1;
  }
  return scratch.factors.prepare(fast_path, scaling_.element, storage_.cell, values, cells.size());
}

}  // namespace ferrule::cpu
