#include "server/runs/store/run_store.h"

#include <gmock/gmock.h>

#include <thread>

#include "tests/support/temporary_folder.h"

namespace muond {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

v1::StoredRun record_of(const std::string& id, v1::Run::State state = v1::Run::succeeded) {
  v1::StoredRun record;
  record.mutable_run()->set_id(id);
  record.mutable_run()->set_state(state);
  return record;
}

TEST(RunStore, FindsARunByAUniquePrefixAfterReopening) {
  const TemporaryFolder folder;
  for (const char* id : {"abc1", "abd2", "b000"}) RunStore(folder / "db").put(record_of(id));
  const RunStore store(folder / "db");
  EXPECT_EQ(store.get("abd").run().id(), "abd2");
  EXPECT_THAT(error_of([&] { std::ignore = store.get("ab"); }), HasSubstr("abc1, abd2"));
  EXPECT_THAT(error_of([&] { std::ignore = store.get("%"); }), HasSubstr("there is no run"));
  EXPECT_FALSE(store.find_request("").has_value());
}

TEST(RunStore, ANameCountsUnlessItAlsoStartsExactlyOneOtherId) {
  const TemporaryFolder folder;
  RunStore store(folder / "db");
  for (const auto& [id, name] : {std::pair("a1", "c"), {"a2", "x"}, {"b1", "a"}, {"c1", "x"}}) {
    v1::StoredRun record = record_of(id);
    record.mutable_run()->set_name(name);
    store.put(record);
  }
  EXPECT_EQ(store.get("a").run().id(), "b1");
  EXPECT_THAT(error_of([&] { std::ignore = store.get("c"); }), HasSubstr("a1, c1"));
  EXPECT_THAT(error_of([&] { std::ignore = store.get("x"); }), HasSubstr("a2, c1"));
}

TEST(RunStore, PagesNeitherSkipNorRepeatWhileRunsComeAndGo) {
  const TemporaryFolder folder;
  RunStore store(folder / "db");
  for (const char* id : {"1", "2", "3", "4", "5"}) store.put(record_of(id));
  v1::ListRunsRequest request;
  request.set_page_size(2);
  std::vector<std::string> seen;
  for (bool more = true; more; more = !request.page_token().empty()) {
    const v1::ListRunsResponse page = store.list(request);
    for (const v1::Run& run : page.runs()) seen.push_back(run.id());
    request.set_page_token(page.next_page_token());
    store.remove(seen.back());
    store.put(record_of("new" + seen.back()));
    store.put(record_of("1", v1::Run::failed));
  }
  EXPECT_THAT(seen, ElementsAre("5", "4", "3", "2", "1"));

  for (int label = 0; label < 2000; ++label) (*request.mutable_labels())[std::to_string(label)];
  EXPECT_THAT([&] { std::ignore = store.list(request); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("at most 100 labels")));
}

TEST(RunStore, TakesWritersFromManyThreads) {
  const TemporaryFolder folder;
  RunStore store(folder / "db");
  {
    std::vector<std::jthread> writers;
    for (int state = v1::Run::queued; state <= v1::Run::cancelled; ++state) {
      writers.emplace_back([&, state] {
        store.put(record_of(std::to_string(state), static_cast<v1::Run::State>(state)));
      });
    }
  }
  EXPECT_EQ(store.list({}).runs_size(), 8);
  EXPECT_EQ(store.unfinished().size(), 4);
}

}  // namespace
}  // namespace muond
