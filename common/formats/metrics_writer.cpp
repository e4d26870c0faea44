#include "common/formats/metrics_writer.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/formats/metrics_file.h"
#include "core/base/fail.h"

namespace muond {
namespace {

constexpr double kSecondsBetweenTries = 1;
// Bounds the memory of a run that rarely saves.
constexpr std::size_t kMostUnsyncedBytes = std::size_t{4} << 20;

}  // namespace

MetricsWriter::MetricsWriter(fs::path path)
    : path_(std::move(path)), file_(std::make_shared<File>(path_, O_RDWR | O_CREAT)) {}

void MetricsWriter::start_after(std::int64_t step, const SetAside& set_aside) {
  const std::scoped_lock lock(mutex_);
  synced_ = place_after(*file_, step).offset;
  if (synced_ < file_->size()) {
    const std::int64_t last = std::max(step + 1, place_after(*file_, INT64_MAX).step);
    const fs::path aside = set_aside.place(path_.filename().native(), last);
    copy_file_durably(path_, aside, synced_);
    sync_directory(aside.parent_path());
    file_->truncate(synced_);
  }
  file_->seek(synced_);
}

void MetricsWriter::replace_last(const google::protobuf::Message& row, std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  write_again();
  // The old row is overwritten, not cut first, since a checkpoint may already rest on it.
  const std::int64_t start = place_after(*file_, step - 1).offset;
  unsynced_.resize(std::max<std::int64_t>(0, start - synced_));
  synced_ = std::min(synced_, start);
  unsynced_ += line_of(row);
  write_again();
}

std::optional<std::string> MetricsWriter::append(const google::protobuf::Message& row) {
  const std::scoped_lock lock(mutex_);
  const std::string line = line_of(row);
  unsynced_ += line;
  if (!file_ && since_failure_.seconds() < kSecondsBetweenTries) return failure_;
  try {
    file_ ? file_->write(line) : write_again();
    if (unsynced_.size() > kMostUnsyncedBytes) {
      file_->sync();
      synced_ += std::ssize(std::exchange(unsynced_, {}));
    }
    return std::nullopt;
  } catch (const Error& error) {
    file_.reset();
    since_failure_ = {};
    return failure_ = error.what();
  }
}

void MetricsWriter::write_again() {
  file_.reset();
  auto file = std::make_shared<File>(path_, O_RDWR);
  file->seek(synced_);
  file->write(unsynced_);
  file->truncate(synced_ + std::ssize(unsynced_));
  file_ = std::move(file);
}

// An editor or rsync puts another file at the path, which then lacks the rows written since.
void MetricsWriter::follow_replacement() {
  const File now(path_, O_RDWR | O_CREAT);
  struct stat opened{};
  struct stat other{};
  if (::fstat(file_->descriptor(), &opened) != 0 || ::fstat(now.descriptor(), &other) != 0)
    fail_system("measure", path_);
  if (opened.st_ino == other.st_ino) return;
  const JournalPlace end = place_after(now, INT64_MAX);
  const std::int64_t start = place_after(*file_, end.step).offset;
  unsynced_ = file_->read_at(start, file_->size() - start);
  synced_ = end.offset;
  write_again();
}

void MetricsWriter::sync() {
  std::unique_lock lock(mutex_);
  try {
    file_ ? follow_replacement() : write_again();
  } catch (const Error& error) {
    file_.reset();
    failure_ = error.what();
    throw;
  }
  const std::shared_ptr<File> file = file_;
  const std::int64_t end = synced_ + std::ssize(unsynced_);
  // Training goes on appending while the disk works.
  lock.unlock();
  try {
    file->sync();
  } catch (const Error& error) {
    lock.lock();
    file_.reset();
    failure_ = error.what();
    throw;
  }
  lock.lock();
  if (file != file_ || end < synced_) return;
  unsynced_.erase(0, end - synced_);
  synced_ = end;
}

}  // namespace muond
