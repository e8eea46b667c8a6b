# Writes kernel_ptx.cc, with the copy kernel's PTX if an nvcc can build it. nvcc runs at configure
# time, because a missing or unusable nvcc must not fail the build.
option(UCM_REQUIRE_PTX "Fail if the copy kernel cannot be built" OFF)
find_program(UCM_NVCC nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin)

set(kernel "${CMAKE_CURRENT_SOURCE_DIR}/src/devices/cuda/copy_kernel")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${kernel}.cu" "${kernel}.h")

set(status "no nvcc was found")
set(errors "")
if(UCM_NVCC)
  execute_process(
    COMMAND "${UCM_NVCC}" -ptx -std=c++17 -arch=compute_75 -ccbin "${CMAKE_CXX_COMPILER}"
            -o "${CMAKE_CURRENT_BINARY_DIR}/copy_kernel.ptx" "${kernel}.cu"
    RESULT_VARIABLE status ERROR_VARIABLE errors)
endif()

if(status EQUAL 0)
  file(READ "${CMAKE_CURRENT_BINARY_DIR}/copy_kernel.ptx" ptx)
  set(ptx "R\"ptx(${ptx})ptx\"")
elseif(UCM_REQUIRE_PTX)
  message(FATAL_ERROR "Cannot build the copy kernel: ${status}\n${errors}")
else()
  message(STATUS "Building without the copy kernel: ${status}\n${errors}")
  set(ptx "nullptr")
endif()

file(CONFIGURE OUTPUT kernel_ptx.cc @ONLY CONTENT [[
#include "devices/cuda/copy_kernel.h"
const char* const ucm::cuda::kKernelPtx = @ptx@;
]])
