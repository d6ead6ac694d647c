// Runs compiled kernels on the caller's stream, with no Python after a variant's first call.
#ifndef FERRULE_CUDA_LAUNCHER_H_
#define FERRULE_CUDA_LAUNCHER_H_

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "driver.h"
#include "program.h"

namespace ferrule::cuda {

// One launch, whose program leaves three grid sizes and then the parameters. Without a cubin it
// clears memory, and its program leaves an address and a number of bytes.
class Step {
 public:
  Step(Program program, std::string cubin, std::string name, int threads, int shared_bytes)
      : program_(std::move(program)),
        cubin_(std::move(cubin)),
        name_(std::move(name)),
        threads_(threads),
        shared_bytes_(shared_bytes) {}

  Status run(const Arguments& arguments, void* stream);

 private:
  Status launch(Values& values, void* stream);
  Status find_function(Function& function);

  const Program program_;
  const std::string cubin_;
  const std::string name_;
  const int threads_;
  const int shared_bytes_;
  std::mutex mutex_;
  std::map<Context, Function> functions_;
};

// What one variant does, and why it could not be compiled if it was not.
struct Plan {
  std::list<Step> steps;
  Status failure;
  bool complete = false;
};

// Fills `plan` for a key: the values of the key's program, then the device's capability.
using Compiler = void (*)(Plan* plan, const int64_t* key, int64_t size);

// An implementation: one plan for each key, compiled when that key is first seen.
class Launcher {
 public:
  Launcher(Program key, Compiler compiler) : key_(std::move(key)), compiler_(compiler) {}

  Status call(const TVMFFIAny* values, int count);
  Status find_plan(const Values& key, Plan*& plan);

 private:
  const Program key_;
  const Compiler compiler_;
  std::shared_mutex mutex_;
  std::map<Values, std::unique_ptr<Plan>> plans_;
};

}  // namespace ferrule::cuda

#endif  // FERRULE_CUDA_LAUNCHER_H_
