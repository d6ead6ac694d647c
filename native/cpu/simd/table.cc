// Compiled once per instruction set, with FERRULE_ISA_<Name> defined and FERRULE_TABLE as k<Name>.
#include "bytes.h"
#include "decode.h"
#include "encode.h"
#include "feedback.h"
#include "float_blocks.h"
#include "hadamard.h"
#include "maxima.h"
#include "measure.h"
#include "nibble_dots.h"
#include "panels.h"
#include "search.h"

namespace ferrule::cpu {
namespace {

template <FloatType T>
constexpr TypedLoops typed_loops() {
  TypedLoops loops{};
  loops.amax = amax<T>;
  loops.block_maxima = block_maxima<T>;
  loops.column_maxima = column_maxima<T>;
  loops.hadamard = hadamard<T>;
  loops.hadamard_amax = hadamard_amax<T>;
  loops.search_blocks = search_blocks<T>;
  loops.search_columns = search_columns<T>;
  loops.encode = encode<T>;
  loops.decode = decode<T>;
  loops.transpose = transpose_values<typename Bits<T>::Scalar>;
  loops.widen = widen_row<T>;
  loops.store_sums = store_sums<T>;
  return loops;
}

constexpr Primitives primitives() {
  Primitives loops{};
  loops.typed[static_cast<int>(FloatType::kFloat32)] = typed_loops<FloatType::kFloat32>();
  loops.typed[static_cast<int>(FloatType::kBFloat16)] = typed_loops<FloatType::kBFloat16>();
  loops.typed[static_cast<int>(FloatType::kFloat16)] = typed_loops<FloatType::kFloat16>();
  loops.choose_scales = choose_scales;
  loops.narrow_scales = narrow_scales;
  loops.scale_factors = scale_factors;
  loops.prepare_encoding = prepare_encoding;
  loops.prepare_decoding = prepare_decoding;
  loops.copy = copy;
  loops.pack_columns = pack_columns;
  loops.pack_rows = pack_rows;
  loops.transpose = transpose;
  loops.measure = measure;
  loops.repeat = repeat;
  loops.divide = divide;
  loops.candidate_errors = candidate_errors;
  loops.round_with_feedback = round_with_feedback;
  loops.dot_floats = dot_floats;
  loops.dot_bytes = dot_bytes;
#if defined(FERRULE_SHORTCUTS)
  loops.nibble_step = kNibbleStep;
  loops.term_bytes = sizeof(Term);
  loops.split_into_terms = split_into_terms;
  loops.dot_nibbles = dot_nibbles;
#endif
  loops.panel_width = kPanelVectors * kFloats;
  loops.multiply_floats = multiply_panels<FloatWords>;
#if defined(FERRULE_ISA_Avx512)
  loops.multiply_pairs = multiply_panels<PairWords>;
  loops.has_fast_pairs = has_fast_pairs;
#endif
  return loops;
}

}  // namespace

// Constant data, so that loading the library runs none of this object's instructions.
constexpr Primitives FERRULE_TABLE = primitives();

}  // namespace ferrule::cpu
