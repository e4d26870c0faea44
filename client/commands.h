#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace muond {

// Every command's arguments. main.cpp says which command takes which.
struct Arguments {
  std::string run;
  std::string path;
  std::vector<std::string> set;
  std::vector<std::string> labels;
  std::vector<std::string> runs;
  std::vector<std::string> trackers;
  std::vector<std::string> grid;
  std::vector<std::string> ranges;
  std::vector<std::string> log_ranges;
  std::int64_t draws = 0;
  std::int64_t draw_seed = 0;
  std::string seeds;
  std::string sweep;
  std::string sort;
  std::string data;
  std::string from;
  std::string tokenizer;
  std::string base;
  std::string dtype;
  std::int64_t max_shard_bytes = 0;
  std::string shell;
  std::optional<std::int64_t> until;
  std::optional<std::int64_t> step;
  std::int64_t ranks_per_host = 0;
  std::int64_t after = 0;
  std::int64_t limit = 0;
  std::string request_id;
  std::string state;
  std::string format = "jsonl";
  bool wait = false;
  bool follow = false;
  bool all = false;
  bool reverse = false;
  bool parameters = false;
  bool samples = false;
  bool recompute = false;
  bool no_wait = false;
  bool best = false;
  bool adapter = false;
  bool force = false;
  bool full = false;
  bool ema = false;
  bool without_data = false;
  bool prune = false;
  bool resume = false;
  bool json = false;
};

// Each returns the exit status, or throws an Error.
namespace commands {

int init(const Arguments& arguments);
int completion(const Arguments& arguments);
int submit(const Arguments& arguments);
int run_here(const Arguments& arguments);
int resume(const Arguments& arguments);
int fork(const Arguments& arguments);
int pause(const Arguments& arguments);
int cancel(const Arguments& arguments);
int remove(const Arguments& arguments);
int checkpoint(const Arguments& arguments);
int wait(const Arguments& arguments);
int watch(const Arguments& arguments);
int plan(const Arguments& arguments);
int list(const Arguments& arguments);
int inspect(const Arguments& arguments);
int metrics(const Arguments& arguments);
int logs(const Arguments& arguments);
int verify(const Arguments& arguments);
int export_model(const Arguments& arguments);
int evaluate(const Arguments& arguments);
int explain(const Arguments& arguments);
int backup(const Arguments& arguments);
int restore(const Arguments& arguments);
int report_run(const Arguments& arguments);
int status(const Arguments& arguments);
int doctor(const Arguments& arguments);
int dashboard(const Arguments& arguments);
int sweep(const Arguments& arguments);
int rank(const Arguments& arguments);
int compare(const Arguments& arguments);
int shutdown(const Arguments& arguments);

}  // namespace commands
}  // namespace muond
