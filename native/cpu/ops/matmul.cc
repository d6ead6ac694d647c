// Multiplies by a quantized weight, or by each of a stack. The rows of x are cut into products, and
// each product gets the method that suits its size. Each sum is made by one thread in a fixed
// order, so the number of threads does not change the result.

#include "matmul/backward.h"
#include "matmul/few_rows.h"
#include "matmul/many_rows.h"

namespace ferrule::cpu {
namespace {

// A product has at most this many rows of x, and so have those that run together. That bounds the
// workspace.
constexpr int64_t kProductRows = 256;

// The most rows for which FewRows is the faster method. It runs at half the speed of full panels,
// and as fast as they do where x fits one term of integers, unless they multiply bfloat16. Those
// are twice as fast, and win from about three eighths of their width.
int64_t few_rows(const Product& product) {
  const int64_t width = product.loops.panel_width;
  const bool has_one_term = FewRows::kind_for(product) == FewRows::Kind::kNibbles &&
                            product.y_type != FloatType::kFloat32;
  if (!has_one_term) return std::max<int64_t>(12, width / 4);
  return ManyRows::works_in_pairs(product) ? width * 3 / 8 : kProductRows;
}

std::unique_ptr<Method> method_for(const Product& product, bool backward) {
  if (backward) return std::make_unique<Backward>(product);
  if (product.x.rows <= few_rows(product)) return std::make_unique<FewRows>(product);
  return std::make_unique<ManyRows>(product);
}

// Products that share the two rounds on the pool, so that small ones keep all threads busy.
class Batch {
 public:
  explicit Batch(bool backward) : backward_(backward) {}

  void add(const Product& product) {
    if (rows_ + product.x.rows > kProductRows) run();
    auto method = method_for(product, backward_);
    const Totals before = totals_;
    totals_ = {before.bytes + method->workspace_bytes(), before.x_pieces + method->x_pieces(),
               before.y_pieces + method->y_pieces()};
    members_.push_back({std::move(method), before});
    rows_ += product.x.rows;
    x_size_ += product.x.rows * product.x.count;
    work_ += product.size.rows * product.size.columns * product.x.rows;
  }

  void run() {
    thread_local Buffer<char> scratch;
    char* const workspace = scratch.take(totals_.bytes);
    for_each_piece(&Totals::x_pieces, 8 * x_size_, [&](const Member& member, int64_t piece) {
      member.method->prepare(piece, workspace + member.before.bytes);
    });
    for_each_piece(&Totals::y_pieces, work_, [&](const Member& member, int64_t piece) {
      member.method->compute(piece, workspace + member.before.bytes);
    });
    *this = Batch(backward_);
  }

 private:
  struct Totals {
    int64_t bytes, x_pieces, y_pieces;
  };
  struct Member {
    std::unique_ptr<Method> method;
    Totals before;
  };

  template <typename Body>
  void for_each_piece(int64_t Totals::* pieces, int64_t work, const Body& body) const {
    const int64_t count = totals_.*pieces;
    const int64_t grain = cdiv(kGrain * count, work + 1);
    parallel_for<run_ranges_on_team>(count, grain, [&](int64_t begin, int64_t end) {
      auto member = members_.begin();
      for (int64_t piece = begin; piece < end; ++piece) {
        while (member + 1 != members_.end() && member[1].before.*pieces <= piece) ++member;
        body(*member, piece - member->before.*pieces);
      }
    });
  }

  bool backward_;
  std::vector<Member> members_;
  Totals totals_{};
  int64_t rows_ = 0, x_size_ = 0, work_ = 0;
};

// Part `index` of an array that is `count` equal parts.
Array nth_part(const Array& array, int64_t index, int64_t count) {
  const int64_t size = size_of(array) / count;
  return {array.data + index * size * array.item_bytes, 1, size, array.item_bytes};
}

std::vector<int64_t> checked_sizes(const Array& sizes, int64_t rows) {
  std::vector<int64_t> found;
  int64_t total = 0;
  for (int64_t i = 0; i < size_of(sizes); ++i) {
    found.push_back(sizes.item_bytes == 4 ? reinterpret_cast<const int32_t*>(sizes.data)[i]
                                          : reinterpret_cast<const int64_t*>(sizes.data)[i]);
    if (found[i] < 0 || found[i] > rows) {
      throw std::invalid_argument("sizes[" + std::to_string(i) + "] is expected to be from 0 to " +
                                  std::to_string(rows) + ", the rows of x, but got " +
                                  std::to_string(found[i]));
    }
    total += found[i];
  }
  if (total != rows) {
    throw std::invalid_argument("sizes are expected to add up to " + std::to_string(rows) +
                                ", the rows of x, but add up to " + std::to_string(total));
  }
  return found;
}

class Matmul {
 public:
  explicit Matmul(const Options& options)
      : x_type_(options.float_type("T")),
        bias_type_(options.float_type("B")),
        y_type_(options.float_type("output")),
        scaling_(options.format_and_tensor_scale()),
        storage_(options.storage("storage")),
        grouped_(options.flag("grouped")),
        stacked_(options.flag("stacked")),
        backward_(options.flag("backward")) {}

  void operator()(const Call& call) const {
    const Array* next = call.arrays;
    const auto take = [&](bool present) { return present ? *next++ : Array{}; };
    const Array x = take(true), data = take(true);
    const Array scales = take(scaling_.scale_type != ScaleType::kNone);
    const Array tensor = take(has_tensor_scale(scaling_)), sizes = take(grouped_);
    const Array bias = take(!backward_), y = take(true);

    const std::vector<int64_t> groups =
        grouped_ ? checked_sizes(sizes, x.rows) : std::vector{x.rows};
    if (size_of(y) == 0) return;
    const int64_t count = groups.size(), height = data.rows / count;
    // The tensor scale multiplies the finished sums, which can overflow first if x is beyond 1e30.
    Scaling blocks = scaling_;
    blocks.tensor_scale = TensorScale::kFactor;
    blocks.tensor = 1;

    Batch batch(backward_);
    for (int64_t group = 0, row = 0; group < count; row += groups[group++]) {
      if (groups[group] == 0) continue;
      const Array own_data{place(data, group * height, 0).data, height, data.columns, 1};
      const TileDecoder weight(call.loops, blocks, storage_, stacked_ ? own_data : data,
                               stacked_ ? nth_part(scales, group, count) : scales);
      const float factor = has_tensor_scale(scaling_)
                               ? tensor_factor(call, floats(tensor)[stacked_ ? group : 0])
                               : 1;
      const int64_t most =
          align(cdiv(groups[group], cdiv(groups[group], kProductRows)), call.loops.panel_width);
      for (int64_t done = 0; done < groups[group]; done += most) {
        const int64_t rows = std::min(most, groups[group] - done);
        batch.add({call.loops,
                   x_type_,
                   bias_type_,
                   y_type_,
                   weight,
                   stacked_ ? 0 : group * height,
                   {height, weight.matrix().columns},
                   factor,
                   source_of(place(x, row + done, 0), rows, x.columns),
                   bias.data ? place(bias, group, 0).data : nullptr,
                   place(y, row + done, 0)});
      }
    }
    batch.run();
  }

 private:
  // What a block whose own scale is 1 is multiplied by.
  float tensor_factor(const Call& call, float tensor) const {
    Scaling scaling = scaling_;
    scaling.tensor = tensor;
    const Element& scale = scaling.scale_element;
    const char one[kSlack] = {static_cast<char>(scale.bias << scale.mantissa_bits)};
    float factors[kSlack];
    call.loops.scale_factors(scaling, one, 1, factors);
    return factors[0];
  }

  FloatType x_type_, bias_type_, y_type_;
  Scaling scaling_;
  Storage storage_;
  bool grouped_, stacked_, backward_;
};

FERRULE_CPU_OPERATION(matmul, Matmul);

}  // namespace
}  // namespace ferrule::cpu
