// The private extension module behind ucm_adapt.store. ucm_adapt/store/_native.pyi has its types.
#include "bindings.h"

NB_MODULE(_native, m) {
  // Engines exit without collecting their objects, which nanobind would report as our leaks.
  nanobind::set_leak_warnings(false);
  ucm::BindDevices(m);
  ucm::BindStages(m);
  ucm::BindStore(m);
  ucm::BindTools(m);
  ucm::BindBenchmarkTimers(m);
}
