option(UCM_TESTS "Build the store's tests" OFF)
option(UCM_WERROR "Treat warnings as errors" OFF)
set(UCM_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

set(warnings -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion $<$<BOOL:${UCM_WERROR}>:-Werror>)
if(UCM_SANITIZE)
  add_compile_options(-fsanitize=${UCM_SANITIZE} -fno-sanitize-recover=all -g1 -Og)
  add_link_options(-fsanitize=${UCM_SANITIZE})
endif()

include(ptx.cmake)

add_library(ucm_store STATIC
  ${CMAKE_CURRENT_BINARY_DIR}/kernel_ptx.cc
  src/agents.cc
  src/block_copy.cc
  src/block_file.cc
  src/block_table.cc
  src/buffer_pool.cc
  src/cache_stage.cc
  src/child.cc
  src/cluster.cc
  src/codec.cc
  src/collector.cc
  src/crc32c.cc
  src/cuda/cuda_device.cc
  src/cuda/driver.cc
  src/cuda/event_fence.cc
  src/cuda/gpu.cc
  src/cuda/ladder.cc
  src/cuda/lane.cc
  src/cuda/pin_table.cc
  src/cuda/self_test.cc
  src/device/copy_queue.cc
  src/device/host_device.cc
  src/device/portable_device.cc
  src/directory.cc
  src/faulty_file_system.cc
  src/file_system.cc
  src/health_monitor.cc
  src/memory.cc
  src/mooncake_stage.cc
  src/mount.cc
  src/placement.cc
  src/policy/learned_policy.cc
  src/policy/lessons.cc
  src/policy/lru_policy.cc
  src/policy/replay.cc
  src/policy/reuse_model.cc
  src/policy/use_history.cc
  src/policy/visits.cc
  src/posix_stage.cc
  src/store.cc
  src/task.cc
  src/thread_pool.cc
)
# The standard headers are most of a build's time, so the sources are compiled as one unit, less
# those whose file-local names are also used elsewhere.
set_target_properties(ucm_store PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(
  src/mooncake_stage.cc src/policy/lessons.cc src/policy/use_history.cc src/posix_stage.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(ucm_store PUBLIC include PRIVATE src)
target_compile_options(ucm_store PRIVATE ${warnings})
target_link_libraries(ucm_store PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  # A domain of our own keeps us apart from the engines' nanobind extensions.
  nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN ucm_adapt
    python/module.cc python/devices.cc python/kernel_timers.cc python/tools.cc)
  set_target_properties(_native PROPERTIES UNITY_BUILD ON)
  target_compile_options(_native PRIVATE ${warnings})
  target_include_directories(_native PRIVATE src)
  target_link_libraries(_native PRIVATE ucm_store)
  install(TARGETS _native LIBRARY DESTINATION ucm_adapt/store)
endif()

if(UCM_TESTS)
  # Under the driver's own name, so that the store's dlopen finds it already loaded.
  find_path(UCM_CUDA_INCLUDE cuda.h HINTS ENV CUDA_HOME PATH_SUFFIXES include REQUIRED)
  add_library(stand_in SHARED tests/stand_in/driver.cc)
  set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
  target_include_directories(stand_in SYSTEM PRIVATE ${UCM_CUDA_INCLUDE})
  target_include_directories(stand_in PRIVATE src)
  target_compile_options(stand_in PRIVATE ${warnings})

  file(GLOB test_sources CONFIGURE_DEPENDS tests/*.cc)
  add_executable(store_tests ${test_sources})
  target_include_directories(store_tests PRIVATE src)
  target_compile_options(store_tests PRIVATE ${warnings})
  target_link_libraries(store_tests PRIVATE ucm_store stand_in)
  set_target_properties(store_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
