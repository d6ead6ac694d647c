// Kernels that use each part of the authors' header, and some that are wrong on purpose.
#include <ferrule/kernel.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <set>
#include <thread>

using namespace ferrule;

namespace {

void convert(Array x, DLDataType, Array y) {
  dispatch<float, float16, bfloat16>(x.dtype(), [&](auto from) {
    dispatch<float, float16, bfloat16>(y.dtype(), [&](auto to) {
      const auto in = x.view<const decltype(from)>();
      const auto out = y.view<decltype(to)>();
      for (int64_t i = 0; i < x.size(); ++i) out[i] = static_cast<float>(in[i]);
    });
  });
}

void gather(View<const int32_t> x, View<int32_t> flat, View<int32_t> by_row,
            View<int32_t> by_axis) {
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t row = i / x.cols(), col = i % x.cols();
    flat[i] = x[i];
    by_row[i] = x.row(row)[col * x.stride(-1)];
    by_axis[i] = x(row / x.dim(1), row % x.dim(1), col);
  }
}

void scalars(std::optional<View<const float>> x, int8_t i, double f, bool b, std::string_view s,
             View<double> y) {
  const double seen[] = {x ? (*x)[0] : -1.0, 1.0 * i, f, 1.0 * b, 1.0 * s.size()};
  std::copy_n(seen, 5, y.data());
}

void codes(View<const uint8_t> x, View<uint8_t> y) { std::copy_n(x.data(), x.size(), y.data()); }

void stream_of(Array x, View<int64_t> y) { y[0] = reinterpret_cast<intptr_t>(x.stream()); }

Status inner(int code) {
  return {static_cast<Code>(code), "the cause"};  // The origin.
}

Status propagate(int code, View<int32_t> notes) {
  notes[0] = 0;
  FERRULE_RETURN_IF_ERROR(inner(code), "in step ", ++notes[0], " of ", 2.5);
  return {};
}

Status ignore(View<int32_t> y) {
  y[0] = 0;
  FERRULE_IGNORE_ERROR(inner(++y[0]));
  return {};
}

void throws(const std::string& what) {
  if (what == "bad_alloc") throw std::bad_alloc();
  if (what == "invalid_argument") throw std::invalid_argument("thrown");
  if (what == "out_of_range") throw std::out_of_range("thrown");
  if (what == "runtime_error") throw std::runtime_error("thrown");
  if (what == "status") throw Exception(FERRULE_ERROR(kDataLoss, "thrown"));
  if (what == "int") throw 1;
}

// Each range lingers until a second thread has come, for ten seconds at most in all.
void visit(int64_t count, bool linger, View<int32_t> visits, View<int64_t> threads) {
  std::mutex mutex;
  std::set<std::thread::id> seen;
  const auto arrive = [&] {
    const std::lock_guard<std::mutex> lock(mutex);
    seen.insert(std::this_thread::get_id());
    return seen.size();
  };
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  std::fill_n(visits.data(), count, 0);
  parallel_for(count, 4, [&](int64_t begin, int64_t end) {
    while (arrive() < 2 && linger && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    parallel_for(end - begin, 1, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) ++visits[begin + i];
    });
  });
  threads[0] = static_cast<int64_t>(seen.size());
}

Status fail_in_loop(bool by_throwing) {
  return parallel_for(1000, 1, [&](int64_t begin, int64_t end) -> Status {
    if (begin > 900 || end <= 900) return {};
    if (by_throwing) throw std::out_of_range("item 900");
    return FERRULE_ERROR(kOutOfRange, "item ", 900);
  });
}

void too_few(DLTensor*) {}

// Doubles x, with the named fault.
void faulty(View<float> x, std::string_view fault, View<float> y, View<float> work) {
  const int64_t size = x.size();
  const int64_t count = fault == "skips the tail" && size > 64 ? size / 64 * 64 : size;
  for (int64_t i = 0; i < count; ++i) y[i] = 2 * x[i] + (fault == "accumulates" ? y[i] : 0);
  if (fault == "writes when empty" && size == 0) y.data()[0] = 0;
  if (size == 0) return;
  volatile float* input = x.data();
  if (fault == "writes after") y.data()[size] = 0;
  if (fault == "writes before") y.data()[-1] = 0;
  if (fault == "writes after scratch") work.data()[work.size()] = 0;
  if (fault == "writes after the input") input[size] = 0;
  if (fault == "writes the input") input[0] = 0;
  if (fault == "restores the input") input[0] = input[0] * 1;
  if (fault == "reads after") y[0] += 0 * input[size];
  if (fault == "ignores strides") {
    for (int64_t i = 0; i < size; ++i) y[i] = 2 * input[i];
  }
}

}  // namespace

FERRULE_KERNEL(convert, convert, "cpu", "header::convert(x: T[*s], U: dtype) -> (y: U[*s])");
FERRULE_KERNEL(gather, gather, "cpu",
               "header::gather(strided x: int32[a, b, c])"
               " -> (flat: int32[a, b, c], by_row: int32[a, b, c], by_axis: int32[a, b, c])");
FERRULE_KERNEL(scalars, scalars, "cpu",
               "header::scalars(x: float32[1]?, i: int, f: float, b: bool, s: str)"
               " -> (y: float64[5])");
FERRULE_KERNEL(codes, codes, "cpu", "header::codes(x: T[..., n]) -> (y: T[..., n])");
FERRULE_KERNEL(stream_of, stream_of, "cpu", "header::stream_of(x: float32[1]) -> (y: int64[1])");
FERRULE_KERNEL(stream_of_gpu, stream_of, "gpu",
               "header::stream_of(x: float32[1]) -> (y: int64[1])");
FERRULE_KERNEL(propagate, propagate, "cpu", "header::propagate(code: int) -> (notes: int32[1])");
FERRULE_KERNEL(ignore, ignore, "cpu", "header::ignore() -> (y: int32[1])");
FERRULE_KERNEL(ignore_too, ignore, "cpu", "other::twice() -> (y: int32[1])");
FERRULE_KERNEL(ignore_again, ignore, "cpu", "header::twice() -> (y: int32[1])");
FERRULE_KERNEL(throws, throws, "cpu", "header::throws(what: str) -> ()");
FERRULE_KERNEL(visit, visit, "cpu",
               "header::visit(n: int, linger: bool) -> (visits: int32[n], threads: int64[1])");
FERRULE_KERNEL(fail_in_loop, fail_in_loop, "cpu", "header::fail_in_loop(by_throwing: bool) -> ()");
FERRULE_KERNEL(too_few, too_few, "cpu", "header::too_few(x: float32[1]) -> (y: float32[1])");
FERRULE_KERNEL(faulty, faulty, "cpu",
               "header::faulty(strided x: float32[..., n], fault: str)"
               " -> (y: float32[..., n], scratch work: float32[n])");
