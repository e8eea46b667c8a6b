// What only the Posix stage does, while storage works. conformance_test.cc tests what all stages
// share.
#include <set>

#include "store_fixture.h"

namespace ucm::testing {

TEST_CASE("blocks round trip across a restart") {
  for (bool direct : {true, false}) {
    CAPTURE(direct);
    StoreFixture fixture([&](PosixOptions& options) { options.direct_io = direct; });
    REQUIRE(Await(fixture.Dump(Range(40))) == Outcomes(40, kOk));
    fixture.Reopen();
    REQUIRE(Await(fixture.Load(Range(40))) == Outcomes(40, kOk));
    for (size_t block : Range(40)) {
      CAPTURE(block);
      REQUIRE(fixture.target.Holds(block, block));
    }
    REQUIRE(fixture.Files().size() == 40);
    if (!direct) REQUIRE(fixture.faults->Calls("direct") == 0);
  }
}

TEST_CASE("compressed and raw files are both read whatever the setting") {
  for (bool compress : {true, false}) {
    CAPTURE(compress);
    StoreFixture fixture([&](PosixOptions& options) { options.compress = compress; });
    Await(fixture.Dump({0}));
    REQUIRE((std::filesystem::file_size(fixture.Files()[0]) < 24576) == compress);
    fixture.options.compress = !compress;
    fixture.Reopen();
    REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
    REQUIRE(fixture.target.Holds(0, 0));
  }
}

TEST_CASE("a prefix lookup stops at the first miss") {
  StoreFixture fixture;
  Await(fixture.Dump({0, 2}));
  const size_t before = fixture.faults->Calls("stat");
  REQUIRE(Await(fixture.Lookup({0, 1, 2}, true)) == Outcomes{kOk, kMissing, kMissing});
  REQUIRE(fixture.faults->Calls("stat") == before + 2);
}

TEST_CASE("several roots share the blocks in any order") {
  StoreFixture fixture(
      [](PosixOptions& o) { o.roots = {o.roots[0] + "/a", o.roots[0] + "/b", o.roots[0] + "/c"}; });
  Await(fixture.Dump(Range(64)));
  std::set<char> used;
  for (const auto& file : fixture.Files()) used.insert(file.string()[fixture.root.size() + 1]);
  REQUIRE(used.size() == 3);

  std::ranges::reverse(fixture.options.roots);
  fixture.Reopen();
  REQUIRE(Await(fixture.Load(Range(64))) == Outcomes(64, kOk));

  // Taking a root away loses that root's blocks and no others.
  std::filesystem::remove_all(fixture.options.roots.back());
  fixture.options.roots.pop_back();
  fixture.Reopen();
  REQUIRE(std::ranges::count(Await(fixture.Lookup(Range(64))), kOk) == std::ssize(fixture.Files()));
}

TEST_CASE("a block larger than the buffer budget still moves") {
  StoreFixture fixture([](PosixOptions& options) { options.buffer_bytes = 1; });
  REQUIRE(Await(fixture.Dump(Range(8))) == Outcomes(8, kOk));
  REQUIRE(Await(fixture.Load(Range(8))) == Outcomes(8, kOk));
}

}  // namespace ucm::testing
