#include "server/runs/tools/token_cache.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <set>

namespace muond {
namespace {

using namespace std::chrono_literals;

// By name, since the state folder may have moved.
void add_entries(const v1::Job& job, std::set<std::string>& names) {
  for (const v1::Tokenized& source : job.data().tokenized())
    names.insert(fs::path(source.folder()).filename());
  for (const v1::Download& download : job.data().downloads())
    names.insert(fs::path(download.path()).parent_path().filename());
}

// python/muond/_cache.py has the names of an entry's files, and touches its lock.
void remove_if_idle(const fs::path& lock_path, const std::string& name, std::chrono::minutes idle) {
  File lock(lock_path, O_RDWR);
  if (!lock.try_lock() || fs::file_time_type::clock::now() - fs::last_write_time(lock_path) < idle)
    return;
  const fs::path partial = lock_path.parent_path() / fmt::format(".{}.partial", name);
  fs::remove_all(partial);
  if (const fs::path entry = lock_path.parent_path() / name; fs::exists(entry))
    fs::rename(entry, partial);
  fs::remove_all(partial);
  fs::remove(lock_path);
}

}  // namespace

void remove_unused_tokens(const DaemonHome& home, const std::vector<v1::StoredRun>& records,
                          const std::vector<v1::Job>& deleted) try {
  if (!fs::exists(home.tokens())) return;
  std::set<std::string> named;
  std::set<std::string> released;
  for (const v1::StoredRun& record : records) add_entries(record.run().job(), named);
  for (const v1::Job& job : deleted) add_entries(job, released);
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(home.tokens()), {})) {
    const std::string name = path.stem().native().substr(1);
    if (path.extension() == ".lock" && !named.contains(name))
      remove_if_idle(path, name, released.contains(name) ? 30min : 7 * 24h);
  }
} catch (const std::runtime_error& error) {
  spdlog::warn("unused tokens stay in the cache: {}", error.what());
}

}  // namespace muond
