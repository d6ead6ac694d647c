// Compiled once per instruction set, with FERRULE_ISA_<Name> defined and FERRULE_TABLE as k<Name>.
#include "bytes.h"
#include "decode.h"
#include "encode.h"
#include "limits.h"
#include "maxima.h"
#include "measure.h"
#include "search.h"

namespace ferrule::cpu {
namespace {

template <Wide T>
constexpr WidePrimitives kWide = {amax<T>,           block_maxima<T>,
                                  column_maxima<T>,  search_blocks<T>,
                                  search_columns<T>, encode<T>,
                                  decode<T>,         transpose_values<typename Bits<T>::Scalar>,
                                  widen_row<T>};

}  // namespace

// Constant data, so that loading the library runs none of this object's instructions.
constexpr Primitives FERRULE_TABLE = {
    {kWide<Wide::kFloat32>, kWide<Wide::kBFloat16>, kWide<Wide::kFloat16>},
    choose_scales,
    narrow_scales,
    scale_factors,
    prepare_encoding,
    prepare_decoding,
    copy,
    pack_columns,
    pack_rows,

    transpose,
    measure,
    limit_read,
    limit_narrow,
    limit_widen,
};

}  // namespace ferrule::cpu
