#include "ucm/query.h"

namespace ucm {

void Query::CountAsked(const std::shared_ptr<Counters>& stage, Task& task) const {
  if (observer) return observer->Reached(stage);
  size_t asked = 0;
  for (size_t i = 0; const Outcome outcome : task.Outcomes()) {
    if (outcome == Outcome::kPending) asked += BlocksOf(i);
    ++i;
  }
  stage->lookup_blocks += asked;
}

void Query::CountHit(Counters& stage, size_t hash) const {
  if (observer) return observer->Found(stage, hash);
  stage.lookup_hits += BlocksOf(hash);
}

}  // namespace ucm
