#include "models/data/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <deque>
#include <map>
#include <mutex>
#include <optional>

#include "core/base/fail.h"
#include "core/base/file_digest.h"
#include "models/data/patience.h"

namespace muond {
namespace {

constexpr std::int64_t kBlockBytes = std::int64_t{1} << 20;
constexpr std::int64_t kSampledBlocks = 256;
// Open files stay readable if they are removed or replaced. Further ones are opened for each read.
constexpr std::size_t kMostKeptOpen = 256;
// Some file systems keep times to two seconds, so a second write may leave them as they were.
constexpr std::time_t kCoarsestTimeSeconds = 2;

using Visit = std::function<void(std::int64_t, std::int64_t)>;

void visit_blocks(std::int64_t first, std::int64_t end, const Visit& visit) {
  const std::int64_t size = end - first;
  const bool whole = size <= kSampledBlocks * kBlockBytes;
  const std::int64_t blocks = whole ? (size + kBlockBytes - 1) / kBlockBytes : kSampledBlocks;
  for (std::int64_t block = 0; block < blocks; ++block) {
    const std::int64_t start =
        whole ? block * kBlockBytes : (size - kBlockBytes) * block / (blocks - 1) / 8 * 8;
    visit(first + start, std::min(kBlockBytes, size - start));
  }
}

struct Stamp {
  std::string text;
  std::int64_t size = 0;
  bool is_regular = false;
  // Whether any later write would change it.
  bool is_settled = false;
};

Stamp stamp_of(const File& file, const fs::path& path) {
  struct stat now{};
  if (::fstat(file.descriptor(), &now) != 0) fail_system("measure", path);
  return {fmt::format("{} {} {}.{} {}.{}", now.st_size, now.st_ino, now.st_mtim.tv_sec,
                      now.st_mtim.tv_nsec, now.st_ctim.tv_sec, now.st_ctim.tv_nsec),
          now.st_size, S_ISREG(now.st_mode),
          std::time(nullptr) - now.st_ctim.tv_sec > kCoarsestTimeSeconds};
}

}  // namespace

class InputFile::State {
 public:
  State(std::string key, fs::path path, bool stays_open)
      : key_(std::move(key)), path_(std::move(path)), stays_open_(stays_open) {
    with_file([&](const File& file) { stamp_ = stamp_of(file, path_); });
    size_ = stamp_.size;
    if (!stamp_.is_regular) refuse(fmt::format("there is no file at {}", path_.string()));
    if (size_ == 0) refuse(fmt::format("{} is empty", path_.string()));
  }

  [[nodiscard]] const std::string& key() const { return key_; }
  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

  void read(std::int64_t offset, std::span<char> bytes) {
    with_file([&](const File& file) {
      // The stamp is taken after the read, so an equal one proves that no write came before it.
      while (true) {
        const bool is_whole = file.read_at(offset, bytes) == std::ssize(bytes);
        if (stamp_of(file, path_).text != stamp_.text) {
          compare_contents(file);
        } else {
          if (!is_whole) refuse_change();
          return;
        }
      }
    });
  }

  InputRecord bind(const std::vector<const InputRecord*>& known, bool sampled) {
    with_file([&](const File& file) {
      if (stamp_of(file, path_).text != stamp_.text) compare_contents(file);
      sampled_ = sampled;
      const auto same = std::ranges::find_if(known, [&](const InputRecord* record) {
        return record->stamp == stamp_.text && record->sampled == sampled;
      });
      digest_ = same != known.end() ? (*same)->digest : digest_of(file, sampled);
    });
    return {key_, path_, digest_, sampled_, stamp_.is_settled ? stamp_.text : ""};
  }

  std::string digest() {
    std::string whole = sampled_ ? "" : digest_;
    if (whole.empty()) with_file([&](const File& file) { whole = digest_of(file, false); });
    return whole;
  }

  void check() {
    // A removed file cannot reach training any more: the next read of it fails.
    if (digest_.empty() || (!stays_open_ && !fs::exists(path_))) return;
    with_file([&](const File& file) {
      if (!stamp_.is_settled || stamp_of(file, path_).text != stamp_.text) compare_contents(file);
    });
  }

 private:
  [[noreturn]] void refuse(const std::string& problem, ErrorKind kind = ErrorKind::kInvalid) const {
    throw Error(kind, key_.empty() ? problem : key_ + ": " + problem, key_);
  }

  [[noreturn]] void refuse_change() const {
    refuse(fmt::format("{} was written to while the run read it; put it back, and resume",
                       path_.string()));
  }

  // After a failure the file is opened again, which is the only cure for a stale handle.
  void with_file(const std::function<void(const File&)>& work) {
    const std::scoped_lock lock(mutex_);
    patiently([&] {
      try {
        work(file_ ? *file_ : file_.emplace(path_, O_RDONLY));
        if (!stays_open_) file_.reset();
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::kInvalid) throw;
        file_.reset();
        if (error.kind() == ErrorKind::kUnreachable) refuse(error.what(), error.kind());
        refuse(fmt::format("there is no file at {}", path_.string()));
      }
    });
  }

  [[nodiscard]] std::string digest_of(const File& file, bool sampled) const {
    if (!sampled) return digest_of_contents(file, size_);
    Hasher digest;
    visit_blocks(0, size_, [&](std::int64_t offset, std::int64_t count) {
      digest.add(file.read_at(offset, count));
    });
    return digest.add(size_).hex();
  }

  // Takes the file's new stamp, if its contents are still the bound ones.
  void compare_contents(const File& file) {
    const Stamp now = stamp_of(file, path_);
    if (now.size != size_ || (!digest_.empty() && digest_of(file, sampled_) != digest_))
      refuse_change();
    stamp_ = now;
  }

  std::string key_;
  fs::path path_;
  bool stays_open_;
  std::int64_t size_ = 0;

  std::mutex mutex_;
  std::optional<File> file_;
  Stamp stamp_;
  // Empty until the file is bound.
  std::string digest_;
  bool sampled_ = false;
};

namespace {

std::mutex inputs_mutex;
std::vector<std::weak_ptr<InputFile::State>> inputs;

std::vector<std::shared_ptr<InputFile::State>> open_inputs() {
  const std::scoped_lock lock(inputs_mutex);
  std::vector<std::shared_ptr<InputFile::State>> open;
  for (const auto& input : inputs) {
    if (auto state = input.lock()) open.push_back(std::move(state));
  }
  return open;
}

}  // namespace

InputFile::InputFile(std::string key, fs::path path) {
  const std::scoped_lock lock(inputs_mutex);
  const bool is_input = !key.empty();
  state_ = std::make_shared<State>(std::move(key), std::move(path),
                                   is_input && inputs.size() < kMostKeptOpen);
  if (is_input) inputs.push_back(state_);
}

const fs::path& InputFile::path() const { return state_->path(); }

std::int64_t InputFile::size() const { return state_->size(); }

void InputFile::read(std::int64_t offset, std::span<char> bytes) const {
  state_->read(offset, bytes);
}

std::string InputFile::read(std::int64_t offset, std::int64_t count) const {
  std::string bytes(std::max<std::int64_t>(0, std::min(count, size() - offset)), '\0');
  read(offset, bytes);
  return bytes;
}

void InputFile::sample_blocks(std::int64_t offset, const Visit& visit) const {
  visit_blocks(offset, size(), visit);
}

void InputFile::add_to_digest(Hasher& digest, std::int64_t offset) const {
  digest.add(size() - offset);
  sample_blocks(offset,
                [&](std::int64_t first, std::int64_t count) { digest.add(read(first, count)); });
}

std::string InputFile::digest() const { return state_->digest(); }

std::vector<InputRecord> bind_inputs(const std::vector<InputRecord>& known) {
  std::multimap<std::string, const InputRecord*> by_path;
  // A file is held against the record at its place under its key, whose kind of digest it takes.
  std::map<std::string, std::deque<bool>> sampled_by_key;
  for (const InputRecord& record : known) {
    by_path.emplace(record.path, &record);
    sampled_by_key[record.key].push_back(record.sampled);
  }
  std::vector<InputRecord> records;
  for (const auto& input : open_inputs()) {
    std::deque<bool>& sampled = sampled_by_key[input->key()];
    const auto [first, end] = by_path.equal_range(input->path());
    std::vector<const InputRecord*> own;
    for (auto record = first; record != end; ++record) own.push_back(record->second);
    records.push_back(input->bind(own, !sampled.empty() && sampled.front()));
    if (!sampled.empty()) sampled.pop_front();
  }
  return records;
}

void check_inputs_unchanged() {
  for (const auto& input : open_inputs()) input->check();
}

}  // namespace muond
