// The controls of the stand-in CUDA driver. Python tests call these functions through ctypes.
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

// Forgets faults, counts and violations, and acts as a driver of this version from now on.
void StandInReset(int version);
// Lets `skip` more calls of the named function through, and fails the next one.
void StandInFail(const char* function, int skip);
// Fails every call of the named function.
void StandInBreak(const char* function);
// Makes the named function hang until StandInHeal(). For a copy function, or for "compute", the
// call returns but the work that it queues blocks its stream. Any other function does not return.
void StandInHang(const char* function);
void StandInHeal();
// Makes each call of the named function take this long.
void StandInSlow(const char* function, int microseconds);
// Limits the bytes that one call may pin, and the bytes that may be pinned in total.
void StandInLimitPinning(size_t at_once, size_t in_all);
void StandInSetAttribute(int attribute, int value);
// Returns the names of all the driver functions, with a space after each.
const char* StandInFunctions();
// Makes the named copy function, or the kernel's launch, drop the last byte of what it moves.
void StandInCorrupt(const char* function);
// Returns the number of calls of the named function. The names "pageable copy" and "copy of mapped
// memory" count those kinds of copy.
size_t StandInCalls(const char* function);
// Returns the first of the driver's rules that a call has broken, or "".
const char* StandInViolation();
// Returns the number of live streams, events, modules, allocations, registrations and context
// references.
size_t StandInLiveResources();
size_t StandInQueuedCopies();

// The functions below play the engine. Allocated memory is on GPU 0, and faults if the host touches
// it.
uintptr_t StandInAllocate(size_t size);
void StandInFree(uintptr_t memory);
// Treats host memory as GPU memory, so that a real engine can compute in it. A size of 0, or
// StandInReset(), undoes that.
void StandInAdopt(void* memory, size_t size);
// Returns a host address at which the test can reach this GPU memory.
void* StandInPeek(uintptr_t memory);
// Queues compute on the default stream that writes a copy of `data`. It runs only once something
// waits for it.
void StandInCompute(uintptr_t memory, const void* data, size_t size);
// Starts or ends a graph capture by the engine, in the global mode. `default_stream` says whether
// the default stream is the captured one.
void StandInCapture(bool active, bool default_stream);
}
#pragma GCC visibility pop
