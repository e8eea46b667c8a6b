// What tests can ask of the stand-in CUDA driver. Python reaches these through ctypes.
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
// Until StandInHeal(), what the named copy function or "compute" queues never runs, and holds up
// its stream. Any other function does not return.
void StandInHang(const char* function);
void StandInHeal();
// Makes each call of the named function take this long.
void StandInSlow(const char* function, int microseconds);
// Refuses to pin more than this in one call, or in all.
void StandInLimitPinning(size_t at_once, size_t in_all);
void StandInSetAttribute(int attribute, int value);
// The names of all the functions, with a space after each.
const char* StandInFunctions();
// Makes the named copy function, or the kernel's launch, drop the last byte of what it moves.
void StandInCorrupt(const char* function);
// "pageable copy" and "copy of mapped memory" are counted too.
size_t StandInCalls(const char* function);
// The first rule that was broken, or "".
const char* StandInViolation();
// Streams, events, modules, allocations, registrations and references to a context.
size_t StandInLiveResources();
size_t StandInQueuedCopies();

// The engine's side. Memory is on GPU 0, and faults if the host touches it.
uintptr_t StandInAllocate(size_t size);
void StandInFree(uintptr_t memory);
// Takes host memory for the GPU's, so that a real engine can compute in it. A size of 0, or a
// reset, gives it back.
void StandInAdopt(void* memory, size_t size);
// The same bytes, at an address that the test can use.
void* StandInPeek(uintptr_t memory);
// Queues compute on the default stream that writes a copy of `data`, once something waits for it.
void StandInCompute(uintptr_t memory, const void* data, size_t size);
// Puts a stream of the engine's under capture, in the global mode; `default_stream` says which.
void StandInCapture(bool active, bool default_stream);
}
#pragma GCC visibility pop
