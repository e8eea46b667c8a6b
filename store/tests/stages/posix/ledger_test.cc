// What the collector concludes from an unfinished first survey, and from the writers' tallies.
#include "stages/posix/capacity/ledger.h"

#include "assertions.h"

namespace ucm::testing {
namespace {

using capacity::kFans;

constexpr size_t kChunksPerFan = 20, kChunkBytes = 100;
constexpr double kStoreBytes = kFans * kChunksPerFan * kChunkBytes;

// Records fans whose chunks have the times 0 to 19.
void RecordFans(capacity::Ledger& ledger, size_t first, size_t end, double tallied = 0) {
  std::vector<capacity::FanSurvey> surveys;
  for (size_t fan = first; fan < end; ++fan) {
    surveys.push_back({fan, {}});
    for (uint8_t time = 0; time < kChunksPerFan; ++time) {
      const Hash hash{uint8_t(fan >> 4), uint8_t(fan << 4), time};
      surveys.back().candidates.push_back({time, {hash, {}}, 1, kChunkBytes, 0});
    }
  }
  ledger.Record(std::move(surveys), tallied);
}

}  // namespace

TEST_CASE("a store's size is assumed until a large enough sample has been surveyed") {
  capacity::Ledger ledger(7);
  RecordFans(ledger, 0, 10);
  REQUIRE_FALSE(ledger.IsMeasured());
  REQUIRE(ledger.UsedBytes(3) == 10);
  REQUIRE(ledger.Excess(0, 0) == 0);
  RecordFans(ledger, 10, kFans / 8);
  REQUIRE(ledger.IsMeasured());
  REQUIRE(ledger.UsedBytes(3) == doctest::Approx(kStoreBytes + 3));
}

TEST_CASE("evicting from the sample does not make the rest of the store look smaller") {
  capacity::Ledger ledger(0);
  RecordFans(ledger, 0, kFans / 8);
  const double excess = ledger.Excess(kStoreBytes / 2, 0);
  REQUIRE(excess == doctest::Approx(kStoreBytes / 16));
  std::vector<capacity::Eviction> evictions;
  for (const auto& oldest : ledger.TakeOldest(excess, SIZE_MAX)) evictions.push_back({oldest, 1});
  ledger.Settle(evictions);
  REQUIRE(ledger.Cutoff() == kChunksPerFan / 2);
  RecordFans(ledger, kFans / 8, kFans / 4);
  REQUIRE(ledger.UsedBytes(0) == doctest::Approx(kStoreBytes - excess));
}

TEST_CASE("surveyed fans make up for the others only while writers outrun the survey") {
  capacity::Ledger ledger(0);
  RecordFans(ledger, 0, kFans / 4);
  const auto excess_after = [&](double written) {
    return ledger.Excess(kStoreBytes, written * kStoreBytes) / kStoreBytes;
  };
  REQUIRE(excess_after(0.01) == doctest::Approx(0.01 / 4));
  REQUIRE(excess_after(0.06) == doctest::Approx(0.05));
  REQUIRE(excess_after(0.4) == doctest::Approx(0.4 / 4 + 0.25 / 4));
}

TEST_CASE("a survey that writers race does not make the store look smaller") {
  constexpr double kWritten = 4096;
  capacity::Ledger ledger(0);
  RecordFans(ledger, 0, kFans);
  ledger.EndSurvey();
  RecordFans(ledger, 0, kFans, kWritten);  // It lists none of the new files.
  ledger.EndSurvey(kWritten);
  REQUIRE(ledger.UsedBytes(kWritten) == kStoreBytes + kWritten);
  // With no writer to explain the shortfall, the files must have been deleted.
  RecordFans(ledger, 0, kFans, kWritten);
  ledger.EndSurvey();
  REQUIRE(ledger.UsedBytes(kWritten) == kStoreBytes);
}

TEST_CASE("chunks that cannot be removed are counted but hide no others") {
  capacity::Ledger ledger(0);
  capacity::FanSurvey crowded{0, {}};
  for (uint8_t time = 0; time < 100; ++time) {
    crowded.candidates.push_back({time, {Hash{0, 0, time}, {}}, 1, kChunkBytes, 0});
  }
  std::vector<capacity::FanSurvey> surveys{crowded};
  for (size_t fan = 1; fan < kFans; ++fan) surveys.push_back({fan, {}});
  ledger.Record(surveys, 0);
  std::vector<capacity::Eviction> failures;
  for (const auto& oldest : ledger.TakeOldest(kStoreBytes, SIZE_MAX)) {
    failures.push_back({oldest, 0, {}, true});
  }
  ledger.Settle(failures);
  REQUIRE(ledger.FansToRefill() == std::vector<size_t>{0});
  ledger.Record({crowded}, 0);
  ledger.EndSurvey();
  REQUIRE(ledger.Cutoff() == int64_t(failures.size()));
  REQUIRE(ledger.UsedBytes(0) == 100 * kChunkBytes);
  ledger.ForgetFailures();
  ledger.Record({crowded}, 0);
  REQUIRE(ledger.Cutoff() == 0);
}

}  // namespace ucm::testing
