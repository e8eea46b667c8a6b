# Defines the target ucm_zstd, which links zstd for the Compress stage.
#
# The static library is preferred, with its symbols hidden. The extension then needs no libzstd at
# run time, and cannot clash with another zstd in the engine's process. Where a system has only the
# shared library, or a static one that cannot go into a shared object, the shared library is linked.
# zstd's own CMake package is not used, because some distributions do not ship it.
option(UCM_REQUIRE_STATIC_ZSTD "Fail if zstd cannot be linked statically" OFF)

find_path(UCM_ZSTD_INCLUDE zstd.h)
find_library(UCM_ZSTD_STATIC libzstd.a)
find_library(UCM_ZSTD_SHARED libzstd.so)

# Sets `result` to whether the calls that the codec makes link from `library` into a shared object.
function(ucm_zstd_links library result)
  set(${result} FALSE PARENT_SCOPE)
  if(NOT UCM_ZSTD_INCLUDE OR NOT library)
    return()
  endif()
  set(source "${CMAKE_CURRENT_BINARY_DIR}/zstd_check.cc")
  file(WRITE "${source}" [[
    #include <zstd.h>
    int main() {
      return ZSTD_compress2(0, 0, 0, 0, 0) + ZSTD_decompressDCtx(0, 0, 0, 0, 0) > 0;
    }
  ]])
  try_compile(links "${CMAKE_CURRENT_BINARY_DIR}/zstd_check" "${source}"
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${UCM_ZSTD_INCLUDE}"
    COMPILE_DEFINITIONS -fPIC
    LINK_OPTIONS -shared -Wl,--no-undefined -Wl,--exclude-libs,libzstd.a
    LINK_LIBRARIES "${library}" Threads::Threads)
  set(${result} ${links} PARENT_SCOPE)
endfunction()

set(zstd_library "${UCM_ZSTD_STATIC}")
ucm_zstd_links("${zstd_library}" zstd_found)
if(NOT zstd_found AND NOT UCM_REQUIRE_STATIC_ZSTD)
  set(zstd_library "${UCM_ZSTD_SHARED}")
  ucm_zstd_links("${zstd_library}" zstd_found)
endif()

if(NOT zstd_found)
  if(UCM_REQUIRE_STATIC_ZSTD)
    set(static_only "UCM_REQUIRE_STATIC_ZSTD is on, so this has to be a libzstd.a built with -fPIC.")
  endif()
  message(FATAL_ERROR
    "Building ucm-adapt needs the header and library of zstd 1.4 or later. ${static_only}\n"
    "  Debian, Ubuntu:  apt-get install libzstd-dev\n"
    "  Fedora, RHEL:    dnf install libzstd-devel\n"
    "  conda:           conda install -c conda-forge zstd\n"
    "If zstd is installed elsewhere, set CMAKE_PREFIX_PATH to the directory that holds its "
    "include and lib directories.")
endif()
message(STATUS "Linking zstd from ${zstd_library}")

add_library(ucm_zstd INTERFACE)
target_include_directories(ucm_zstd SYSTEM INTERFACE "${UCM_ZSTD_INCLUDE}")
target_link_libraries(ucm_zstd INTERFACE "${zstd_library}" Threads::Threads)
target_link_options(ucm_zstd INTERFACE LINKER:--exclude-libs,libzstd.a)
