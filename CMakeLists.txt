cmake_minimum_required(VERSION 3.20)
project(ucm_adapt LANGUAGES CXX)

add_subdirectory(store)

if(SKBUILD AND NOT SKBUILD_STATE STREQUAL "editable")
  install(FILES compat_matrix.toml DESTINATION ucm_adapt)
endif()
