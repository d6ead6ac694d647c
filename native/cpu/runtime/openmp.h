// Runs a loop on a framework's OpenMP threads.
//
// They spin for milliseconds after each of the framework's operators. A short loop between two
// operators would share its cores with them, so it uses them instead of the pool.
#ifndef FERRULE_CPU_RUNTIME_OPENMP_H_
#define FERRULE_CPU_RUNTIME_OPENMP_H_

namespace ferrule::cpu::openmp {

// Adopts the runtime that `library`, a handle from dlopen, is linked to, if there is one.
void adopt(void* library);

// The size of the calling thread's team. It is 0 where there is no runtime that is safe to call.
int team_size();

// Calls `member(context)` on each thread of that team, and waits for them.
void run_on_team(void (*member)(void*), void* context);

}  // namespace ferrule::cpu::openmp

#endif  // FERRULE_CPU_RUNTIME_OPENMP_H_
