// What is static about an operation, read by name. src/ferrule/core/cpu.py writes the text.
#ifndef FERRULE_CPU_RUNTIME_OPTIONS_H_
#define FERRULE_CPU_RUNTIME_OPTIONS_H_

#include <initializer_list>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "../formats.h"

namespace ferrule::cpu {

// Each reader throws std::invalid_argument for a name that is missing.
class Options {
 public:
  // Words of the form name=value. A record's fields have dotted names, and a tuple is its length.
  explicit Options(std::string_view text);

  const std::string& word(const std::string& name) const;
  int64_t integer(const std::string& name) const;
  bool flag(const std::string& name) const { return integer(name) != 0; }
  // It travels as its bits, so that neither the locale nor the rounding mode can change it.
  float real(const std::string& name) const;

  template <typename T>
  T choice(const std::string& name,
           std::initializer_list<std::pair<std::string_view, T>> choices) const {
    for (const auto& [spelling, value] : choices) {
      if (spelling == word(name)) return value;
    }
    throw std::invalid_argument("the option " + name + " cannot be " + word(name));
  }

  FloatType float_type(const std::string& name) const;
  Element element(const std::string& name) const;
  Extent extent(const std::string& name) const;
  Storage storage(const std::string& name) const;
  std::vector<Storage> storages(const std::string& name) const;
  // Enough to read scales.
  Scaling format(const std::string& name) const;
  // The same, from the options `format` and `tensor_scale`.
  Scaling format_and_tensor_scale() const;
  // Enough to choose them: the options `format` and `rule`.
  Scaling format_and_rule() const;

 private:
  std::map<std::string, std::string> words_;
};

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_RUNTIME_OPTIONS_H_
