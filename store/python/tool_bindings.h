// What the command line's tools run of the store's own code.
#pragma once

#include <nanobind/nanobind.h>

namespace ucm {

void BindTools(nanobind::module_& m);

}  // namespace ucm
