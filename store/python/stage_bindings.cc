// Binds the parts of stages that Python creates or drives itself: injected faults, Mooncake's
// agents, the policy state and mounts.
#include "bindings.h"
#include "conversions.h"
#include "stages/posix/mount.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ucm {
namespace {

struct MountHandle {
  std::shared_ptr<Mount> mount;
};

void BindFaults(nb::module_& m) {
  nb::class_<FaultsHandle>(m, "Faults")
      .def(nb::init<>())
      .def(
          "inject",
          [](FaultsHandle& self, const std::string& operation, int error, int delay_ms, bool hang) {
            self.files->Inject(operation, {error, std::chrono::milliseconds(delay_ms), hang});
          },
          "operation"_a, nb::kw_only(), "error"_a = 0, "delay_ms"_a = 0, "hang"_a = false)
      .def("heal", [](FaultsHandle& self) { self.files->Heal(); })
      .def("calls", [](FaultsHandle& self, const std::string& operation) {
        return self.files->Calls(operation);
      });
}

void BindAgents(nb::module_& m) {
  using Strings = const std::vector<nb::bytes>&;
  nb::class_<AgentsHandle>(m, "Agents")
      .def(
          "__init__",
          [](AgentsHandle* self, const std::string& name, Strings caller, Strings lender,
             Strings environment, double probe_timeout, double call_timeout) {
            new (self) AgentsHandle{
                StartAgents({name, ToStrings(caller), ToStrings(lender), ToStrings(environment),
                             Seconds(probe_timeout), Seconds(call_timeout)})};
          },
          "name"_a, "caller"_a, "lender"_a, "environment"_a, "probe_timeout"_a, "call_timeout"_a)
      .def(
          "await_start",
          [](AgentsHandle& self, double timeout) {
            return self.agents->AwaitStart(Seconds(timeout));
          },
          NoGil());
}

void BindPolicyState(nb::module_& m) {
  nb::class_<PolicyStateHandle>(m, "PolicyState")
      .def(nb::init<>())
      .def("restore",
           [](PolicyStateHandle& self, const nb::bytes& bytes) {
             return self.state->Restore({bytes.c_str(), bytes.size()});
           })
      .def("take_snapshot", [](PolicyStateHandle& self) {
        const std::string bytes = self.state->TakeSnapshot();
        return nb::bytes(bytes.data(), bytes.size());
      });
}

void BindMount(nb::module_& m) {
  nb::class_<MountHandle>(m, "Mount")
      .def("__init__",
           [](MountHandle* self, const nb::bytes& root) {
             new (self) MountHandle{Mount::Of({root.c_str(), root.size()})};
           })
      .def("open", [](const MountHandle& self) {
        // The GIL is released by hand, and not with nanobind's guard. At exit, Python ends a daemon
        // thread that asks for the GIL by unwinding its stack, and unwinding out of the guard's
        // destructor would abort the process.
        const auto mount = self.mount;
        PyThreadState* thread = PyEval_SaveThread();
        const int result = mount->Open();
        PyEval_RestoreThread(thread);
        if (result >= 0) return result;
        PyErr_SetObject(PyExc_OSError, nb::make_tuple(-result, ErrorText(result)).ptr());
        throw nb::python_error();
      });
}

}  // namespace

void BindStages(nb::module_& m) {
  BindFaults(m);
  BindAgents(m);
  BindPolicyState(m);
  BindMount(m);
}

}  // namespace ucm
