// The test runner, which is doctest's. `store_tests --help` lists its options. For example:
//
//   store_tests --test-case='*prefix lookup*' --subcase='Cache|Posix on cuda'
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>
