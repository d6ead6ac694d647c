// Lets FERRULE_STATUS, FERRULE_RETURN_IF_ERROR and FERRULE_IGNORE_ERROR take an ncclResult_t.
//
//   FERRULE_RETURN_IF_ERROR(ncclGroupEnd(), "closing the group");
#ifndef FERRULE_NCCL_H_
#define FERRULE_NCCL_H_

#include <ferrule/results.h>
#include <nccl.h>

namespace ferrule {

template <>
struct ResultTraits<ncclResult_t> {
  // ncclInProgress, from a non-blocking communicator, is an error with the code kDeferred.
  static Status to_status(ncclResult_t result, const char* call, Location where) {
    if (result == ncclSuccess) return {};
    return results::to_status(results::kNccl, result, call,
                              {nullptr, ncclGetErrorString(result), ncclGetLastError(nullptr)},
                              where);
  }
};

}  // namespace ferrule

#endif  // FERRULE_NCCL_H_
