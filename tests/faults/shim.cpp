// Preloaded into muond and its workers, this makes their file calls fail. tests/support/faults.py
// drives it, through a file that $FAULTS_CONTROL names and that all of the processes map.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <string>
#include <string_view>

namespace {

// Any argument or result of the calls below fits one, on the ABIs that muond runs on.
using Word = long;
using Text = std::array<char, 512>;

struct Control {
  // Only paths under `scope` are touched. Those that contain `spared` never fail.
  Text scope;
  Text spared;
  // If it is set, each call's name is appended to this file.
  Text trace;
  // The `countdown`th call whose name contains `target` fails with `error`, and then all calls in
  // scope do, for `nanoseconds`.
  Text target;
  // The first process to make a call whose name contains this is killed, or hangs in it.
  Text fatal;
  std::atomic<std::int64_t> countdown;
  std::int64_t error;
  std::int64_t nanoseconds;
  std::atomic<std::int64_t> failing_until;
  std::atomic<std::int64_t> failures;
  std::atomic<std::int64_t> kills_left;
  std::int64_t only_hangs;
  std::int64_t wall_clock_lead_seconds;
  // Slows each step of the spared run, or of all runs if none is spared.
  std::int64_t step_microseconds;
};

Control* control() {
  static Control* const mapped = []() -> Control* {
    const std::string_view program = program_invocation_short_name;
    const char* path = std::getenv("FAULTS_CONTROL");
    if (path == nullptr || (program != "muond" && program != "muon-worker")) return nullptr;
    const auto file = static_cast<int>(::syscall(SYS_openat, AT_FDCWD, path, O_RDWR));
    void* address = ::mmap(nullptr, sizeof(Control), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    ::close(file);
    return address == MAP_FAILED ? nullptr : static_cast<Control*>(address);
  }();
  return mapped;
}

std::string path_of(Word descriptor) {
  Text path{};
  const std::string link = "/proc/self/fd/" + std::to_string(static_cast<int>(descriptor));
  return ::readlink(link.c_str(), path.data(), path.size() - 1) > 0 ? path.data() : "";
}

std::string text_of(Word address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it was a pointer in the caller.
  return address == 0 ? "" : reinterpret_cast<const char*>(address);
}

std::string path_at(Word folder, Word name) {
  const std::string path = text_of(name);
  return path.starts_with('/') ? path : path_of(folder) + "/" + path;
}

// "muond fsync /home/runs/*/record.json.new;", with a star for each part that is drawn at random.
std::string name_of(std::string_view call, std::string path) {
  for (const std::string_view parent : {"/runs/", "/scratch/"}) {
    const std::size_t at = path.find(parent);
    if (at == std::string::npos) continue;
    const std::size_t start = at + parent.size();
    path.replace(start, path.find('/', start) - start, "*");
  }
  return std::string(program_invocation_short_name) + " " + std::string(call) + " " + path + ";";
}

std::int64_t now() {
  timespec time{};
  ::syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

bool contains(const std::string& text, const Text& part) {
  return part[0] != '\0' && text.find(part.data()) != std::string::npos;
}

bool fails(std::string_view call, const std::string& path) {
  Control& own = *control();
  const std::string_view scope = own.scope.data();
  if (scope.empty() || !path.starts_with(scope) || path.ends_with("/muond.log")) return false;
  const bool is_spared = contains(path, own.spared);
  if ((is_spared || own.spared[0] == '\0') && call == "write" && path.ends_with("/metrics.jsonl"))
    ::usleep(own.step_microseconds);
  if (is_spared) return false;
  const std::string name = name_of(call, path.substr(scope.size()));
  if (own.trace[0] != '\0') {
    const Word file = ::syscall(SYS_openat, AT_FDCWD, own.trace.data(), O_WRONLY | O_APPEND);
    ::syscall(SYS_write, file, name.data(), name.size());
    ::close(static_cast<int>(file));
  }
  if (contains(name, own.fatal) && own.kills_left-- > 0) {
    while (own.only_hangs != 0) ::pause();
    ::kill(::getpid(), SIGKILL);
  }
  if (contains(name, own.target) && --own.countdown == 0) {
    own.failing_until = now() + own.nanoseconds;
  } else if (now() >= own.failing_until) {
    return false;
  }
  ++own.failures;
  errno = static_cast<int>(own.error);
  return true;
}

}  // namespace

// The symbol is given apart from the name, so that the C library's own declaration is no conflict.
#define FAULTY(symbol, call, path, failure)                                                    \
  extern "C" Word faulty_##call##_##symbol(Word a, Word b, Word c, Word d,                     \
                                           Word e) __asm__(#symbol);                           \
  Word faulty_##call##_##symbol(Word a, Word b, Word c, Word d, Word e) {                      \
    static const auto real =                                                                   \
        reinterpret_cast<Word (*)(Word, Word, Word, Word, Word)>(::dlsym(RTLD_NEXT, #symbol)); \
    const int before = errno;                                                                  \
    if (control() != nullptr && fails(#call, path)) return failure;                            \
    errno = before;                                                                            \
    return real(a, b, c, d, e);                                                                \
  }

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,performance-no-int-to-ptr)
FAULTY(open, open, text_of(a), -1)
FAULTY(open64, open, text_of(a), -1)
FAULTY(openat, open, path_at(a, b), -1)
FAULTY(openat64, open, path_at(a, b), -1)
FAULTY(fopen, open, text_of(a), 0)
FAULTY(fopen64, open, text_of(a), 0)
FAULTY(opendir, list, text_of(a), 0)
FAULTY(fdopendir, list, path_of(a), 0)
// A DIR of the GNU C library starts with its descriptor.
FAULTY(readdir, list, path_of(*reinterpret_cast<int*>(a)), 0)
FAULTY(readdir64, list, path_of(*reinterpret_cast<int*>(a)), 0)
FAULTY(stat, stat, text_of(a), -1)
FAULTY(stat64, stat, text_of(a), -1)
FAULTY(lstat, stat, text_of(a), -1)
FAULTY(lstat64, stat, text_of(a), -1)
FAULTY(fstat, stat, path_of(a), -1)
FAULTY(fstat64, stat, path_of(a), -1)
// What a program that was built for a C library before 2.33 calls instead.
FAULTY(__xstat, stat, text_of(b), -1)
FAULTY(__xstat64, stat, text_of(b), -1)
FAULTY(__lxstat, stat, text_of(b), -1)
FAULTY(__lxstat64, stat, text_of(b), -1)
FAULTY(__fxstat, stat, path_of(b), -1)
FAULTY(__fxstat64, stat, path_of(b), -1)
FAULTY(read, read, path_of(a), -1)
FAULTY(pread, read, path_of(a), -1)
FAULTY(pread64, read, path_of(a), -1)
FAULTY(write, write, path_of(a), -1)
FAULTY(pwrite, write, path_of(a), -1)
FAULTY(pwrite64, write, path_of(a), -1)
FAULTY(ftruncate, truncate, path_of(a), -1)
FAULTY(ftruncate64, truncate, path_of(a), -1)
FAULTY(fsync, sync, path_of(a), -1)
FAULTY(fdatasync, sync, path_of(a), -1)
FAULTY(flock, lock, path_of(a), -1)
FAULTY(rename, rename, text_of(b), -1)
FAULTY(link, link, text_of(b), -1)
FAULTY(mkdir, mkdir, text_of(a), -1)
FAULTY(mkdtemp, mkdir, text_of(a), 0)
FAULTY(remove, remove, text_of(a), -1)
FAULTY(unlink, remove, text_of(a), -1)
FAULTY(unlinkat, remove, path_at(a, b), -1)
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,performance-no-int-to-ptr)

// To a process that reads a wall clock ahead of the kernel's, every wait by that clock is as long
// as it would be if the clock had just been set back.
extern "C" int leading_clock(clockid_t clock, timespec* time) __asm__("clock_gettime");
int leading_clock(clockid_t clock, timespec* time) {
  const auto result = static_cast<int>(::syscall(SYS_clock_gettime, clock, time));
  if (clock == CLOCK_REALTIME && control() != nullptr)
    time->tv_sec += control()->wall_clock_lead_seconds;
  return result;
}
