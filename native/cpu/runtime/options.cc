#include "options.h"

#include <cfloat>
#include <cstring>

namespace ferrule::cpu {

Options::Options(std::string_view text) {
  while (!text.empty()) {
    const std::string_view pair = text.substr(0, text.find(' '));
    const size_t equals = pair.find('=');
    words_.emplace(pair.substr(0, equals), pair.substr(equals + 1));
    text.remove_prefix(std::min(pair.size() + 1, text.size()));
  }
}

const std::string& Options::word(const std::string& name) const {
  const auto found = words_.find(name);
  if (found == words_.end()) throw std::invalid_argument("the option " + name + " is missing");
  return found->second;
}

int64_t Options::integer(const std::string& name) const { return std::stoll(word(name)); }

float Options::real(const std::string& name) const {
  const auto bits = static_cast<uint32_t>(integer(name));
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

FloatType Options::float_type(const std::string& name) const {
  return choice<FloatType>(name, {{"float32", FloatType::kFloat32},
                                  {"bfloat16", FloatType::kBFloat16},
                                  {"float16", FloatType::kFloat16}});
}

Element Options::element(const std::string& name) const {
  const auto fact = [&](const char* field) { return static_cast<int>(integer(name + field)); };
  return {fact(".exponent_bits"), fact(".mantissa_bits"), fact(".bias"), fact(".emax"),
          real(name + ".max")};
}

Extent Options::extent(const std::string& name) const {
  return {integer(name + ".0"), integer(name + ".1")};
}

Storage Options::storage(const std::string& name) const {
  Storage storage;
  storage.block = extent(name + ".block");
  storage.cell = extent(name + ".cell");
  storage.padding = extent(name + ".padding");
  storage.transposed = flag(name + ".transposed");
  storage.scale_transposed = flag(name + ".scale_transposed");
  storage.swizzled = word(name + ".scale_layout") == "swizzled";
  return storage;
}

std::vector<Storage> Options::storages(const std::string& name) const {
  std::vector<Storage> found;
  for (int i = 0; i < integer(name); ++i) found.push_back(storage(name + "." + std::to_string(i)));
  return found;
}

Scaling Options::format(const std::string& name) const {
  Scaling scaling{};
  scaling.element = element(name + ".element");
  scaling.scale_type = choice<ScaleType>(name + ".scale", {{"None", ScaleType::kNone},
                                                           {"float32", ScaleType::kFloat32},
                                                           {"float8_e8m0fnu", ScaleType::kE8M0},
                                                           {"float8_e4m3fn", ScaleType::kE4M3}});
  scaling.has_blocks = extent(name + ".block").rows != kWhole;
  if (scaling.scale_type == ScaleType::kE4M3) scaling.scale_element = element(name + ".scale");
  return scaling;
}

Scaling Options::format_and_tensor_scale() const {
  Scaling scaling = format("format");
  if (scaling.scale_type != ScaleType::kE4M3) return scaling;
  scaling.tensor_scale = choice<TensorScale>("tensor_scale", {{"amax", TensorScale::kAmax},
                                                              {"factor", TensorScale::kFactor},
                                                              {"divisor", TensorScale::kDivisor}});
  return scaling;
}

Scaling Options::format_and_rule() const {
  Scaling scaling = format("format");
  scaling.rule = choice<Rule>("rule.name", {{"amax", Rule::kAmax},
                                            {"delayed", Rule::kDelayed},
                                            {"up", Rule::kUp},
                                            {"floor", Rule::kFloor},
                                            {"threshold", Rule::kThreshold},
                                            {"search", Rule::kSearch}});
  // A significand halfway between MAX's and 2 rounds up. E4M3 lacks the last value below 2.
  const bool is_e4m3 = word("format.element") == "float8_e4m3fn";
  scaling.threshold = is_e4m3 ? 1.75f : 2 - 1.0f / (2 << scaling.element.mantissa_bits);
  scaling.pow2 = flag("rule.pow2");
  scaling.epsilon = real("rule.epsilon");
  scaling.scale_dtype = float_type("rule.scale_dtype");
  // As in Transformer Engine, a block's multiplier stops at the largest value of the input's type.
  const bool has_float_blocks = scaling.has_blocks && scaling.scale_type == ScaleType::kFloat32;
  scaling.limit = has_float_blocks ? real("T.max") : FLT_MAX;
  return scaling;
}

}  // namespace ferrule::cpu
