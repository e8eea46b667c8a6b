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

include(cmake/ptx.cmake)
include(cmake/zstd.cmake)

add_library(ucm_store STATIC
  ${CMAKE_CURRENT_BINARY_DIR}/kernel_ptx.cc
  src/core/lost_saves.cc
  src/core/memory.cc
  src/core/placement.cc
  src/core/prefix_search.cc
  src/core/query.cc
  src/core/store.cc
  src/core/task.cc
  src/core/thread_pool.cc
  src/devices/copy_queue.cc
  src/devices/cuda/copy_paths.cc
  src/devices/cuda/copy_stream.cc
  src/devices/cuda/cuda_device.cc
  src/devices/cuda/driver.cc
  src/devices/cuda/event_fence.cc
  src/devices/cuda/gpu.cc
  src/devices/cuda/pin_table.cc
  src/devices/cuda/self_test.cc
  src/devices/host_device.cc
  src/devices/portable_device.cc
  src/devices/streaming_copy.cc
  src/format/chunk_encoder.cc
  src/format/chunk_file.cc
  src/format/chunk_header.cc
  src/format/codec.cc
  src/format/crc32c.cc
  src/stages/buffer_pool.cc
  src/stages/cache/block_index.cc
  src/stages/cache/cache_stage.cc
  src/stages/cache/policy/cached_chains.cc
  src/stages/cache/policy/learned_policy.cc
  src/stages/cache/policy/lru_policy.cc
  src/stages/cache/policy/policy_state.cc
  src/stages/cache/policy/replay.cc
  src/stages/cache/policy/reuse_model.cc
  src/stages/cache/policy/use_history.cc
  src/stages/chunk_copy.cc
  src/stages/health_monitor.cc
  src/stages/next_stage.cc
  src/stages/posix/capacity/allowance.cc
  src/stages/posix/capacity/evictor.cc
  src/stages/posix/capacity/lease.cc
  src/stages/posix/capacity/ledger.cc
  src/stages/posix/capacity/report.cc
  src/stages/posix/capacity/shared_directory.cc
  src/stages/posix/capacity/space_limit.cc
  src/stages/posix/capacity/spot_check.cc
  src/stages/posix/capacity/stored_files.cc
  src/stages/posix/capacity/tallies.cc
  src/stages/posix/capacity/term.cc
  src/stages/posix/collector.cc
  src/stages/posix/directory.cc
  src/stages/posix/faulty_file_system.cc
  src/stages/posix/file_reader.cc
  src/stages/posix/file_system.cc
  src/stages/posix/file_writer.cc
  src/stages/posix/finder.cc
  src/stages/posix/mount.cc
  src/stages/posix/open_file.cc
  src/stages/posix/posix_stage.cc
  src/stages/remote/agents.cc
  src/stages/remote/child_process.cc
  src/stages/remote/cluster.cc
  src/stages/remote/mooncake_executor.cc
  src/stages/remote/mooncake_stage.cc
)
# Parsing the standard headers takes most of a build's time, so each target is compiled as one unit.
# Names in anonymous namespaces therefore have to be unique within a target.
set_target_properties(ucm_store PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(ucm_store PUBLIC include PRIVATE src)
target_compile_options(ucm_store PRIVATE ${warnings})
target_link_libraries(ucm_store PUBLIC ucm_zstd Threads::Threads ${CMAKE_DL_LIBS})

if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  # NB_DOMAIN keeps this module's types apart from those of the engines' nanobind extensions.
  nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN ucm_adapt
    python/benchmark_timers.cc
    python/device_bindings.cc
    python/module.cc
    python/pipeline.cc
    python/stage_bindings.cc
    python/store_bindings.cc
    python/tool_bindings.cc
  )
  set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(_native PRIVATE ${warnings})
  target_include_directories(_native PRIVATE src)
  target_link_libraries(_native PRIVATE ucm_store)
  install(TARGETS _native LIBRARY DESTINATION ucm_adapt/store)
endif()

if(UCM_TESTS)
  find_package(doctest 2.4.9 CONFIG QUIET)
  if(NOT doctest_FOUND)
    message(FATAL_ERROR "The store's tests need doctest 2.4.9 or later. Install doctest-dev on "
                        "Debian or Ubuntu, doctest-devel on Fedora, or doctest from conda-forge.")
  endif()

  # The stand-in is built as libcuda.so.1, so that the store's dlopen finds it already loaded.
  find_path(UCM_CUDA_INCLUDE cuda.h HINTS ENV CUDA_HOME PATH_SUFFIXES include REQUIRED)
  add_library(stand_in SHARED tests/devices/cuda/stand_in/driver.cc)
  set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
  target_include_directories(stand_in SYSTEM PRIVATE ${UCM_CUDA_INCLUDE})
  target_include_directories(stand_in PRIVATE src)
  target_compile_options(stand_in PRIVATE ${warnings})

  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/*_test.cc)
  add_executable(store_tests tests/main.cc ${test_sources})
  target_include_directories(store_tests PRIVATE src tests)
  target_compile_options(store_tests PRIVATE ${warnings})
  target_link_libraries(store_tests PRIVATE ucm_store stand_in doctest::doctest)
  set_target_properties(store_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  set_source_files_properties(tests/main.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  # Fully optimising the assertions takes far longer than it saves. The store itself is unaffected.
  target_compile_options(store_tests PRIVATE -Og)
endif()
