#include "server/job/search_space.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <cmath>
#include <random>
#include <set>

#include "common/formats/text_file.h"
#include "core/base/fail.h"
#include "server/schema/keys.h"
#include "server/schema/scalars.h"

namespace muond {
namespace {

constexpr std::size_t kMostRuns = 1000;
constexpr std::size_t kLongestName = 200;

// "KEY=A,[B,C]" gives "KEY=A" and "KEY=[B,C]".
std::vector<Settings> alternatives(const std::string& axis) {
  const std::size_t start = axis.find('=') + 1;
  if (start < 2) fail(ErrorKind::kInvalid, "--grid {}: write KEY=A,B,C", axis);
  std::vector<std::string> values(1);
  int depth = 0;
  bool is_quoted = false;
  for (char before = 0; const char c : axis.substr(start)) {
    if (std::exchange(before, c) != '\\' && c == '"') is_quoted = !is_quoted;
    if (!is_quoted)
      depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    if (c == ',' && depth == 0 && !is_quoted) {
      values.emplace_back();
    } else {
      values.back() += c;
    }
  }
  std::vector<Settings> all;
  all.reserve(values.size());
  for (const std::string& value : values)
    all.push_back({axis.substr(0, start) + std::string(absl::StripAsciiWhitespace(value))});
  return all;
}

bool takes_whole_numbers(const std::string& key) {
  const Block* block = v1::Job::descriptor();
  const Field* field = nullptr;
  for (const std::string& part : std::vector<std::string>(absl::StrSplit(key, '.'))) {
    field = block != nullptr ? find_key(*block, part.substr(0, part.find('['))) : nullptr;
    if (field == nullptr) return false;
    block = field->message_type();
  }
  return field != nullptr &&
         (field->cpp_type() == Field::CPPTYPE_INT32 || field->cpp_type() == Field::CPPTYPE_INT64);
}

// Gives each draw a value from a slice of the range that is its own, so that no part is left out.
// Only the generator's own output is used, since the library's distributions differ between builds.
void draw_from(const std::string& range, bool is_logarithmic, std::mt19937_64& random,
               std::vector<Settings>& draws) {
  const char* flag = is_logarithmic ? "--log-range" : "--range";
  const std::string key = range.substr(0, range.find('='));
  const std::vector<std::string> ends =
      absl::StrSplit(range.substr(std::min(range.size(), key.size() + 1)), "..");
  const double low = parse_number(ends.front()).value_or(NAN);
  const double high = parse_number(ends.back()).value_or(NAN);
  if (key.empty() || ends.size() != 2 || !std::isless(low, high))
    fail(ErrorKind::kInvalid, "{} {}: write KEY=LOW..HIGH, the lower number first", flag, range);
  if (is_logarithmic && low <= 0) fail(ErrorKind::kInvalid, "{} {}: must lie above 0", flag, range);

  std::vector<std::pair<std::uint64_t, std::size_t>> slices(draws.size());
  for (std::size_t index = 0; index < slices.size(); ++index) slices[index] = {random(), index};
  std::ranges::sort(slices);
  for (std::size_t index = 0; index < draws.size(); ++index) {
    const double within = std::ldexp(static_cast<double>(random() >> 11), -53);
    const double share =
        (static_cast<double>(slices[index].second) + within) / static_cast<double>(draws.size());
    const double value =
        is_logarithmic ? low * std::pow(high / low, share) : std::lerp(low, high, share);
    // A narrow range needs more digits.
    const int digits =
        3 + std::max(0, static_cast<int>(std::log10(std::abs(high) / (high - low) + 1)));
    draws[index].push_back(takes_whole_numbers(key)
                               ? fmt::format("{}={:.0f}", key, value)
                               : fmt::format("{}={:.{}g}", key, value, digits));
  }
}

std::vector<Settings> draws_of(const v1::StartSweepRequest& request) {
  const bool has_ranges = !request.ranges().empty() || !request.log_ranges().empty();
  if (has_ranges && request.draws() <= 0)
    fail(ErrorKind::kInvalid, "a range needs --draws N, the number of values to take from it");
  if (!has_ranges && request.draws() != 0)
    fail(ErrorKind::kInvalid, "--draws goes with --range or --log-range");
  std::vector<Settings> draws(std::clamp<std::size_t>(request.draws(), 1, kMostRuns + 1));
  std::mt19937_64 random(request.draw_seed());
  for (const std::string& range : request.ranges()) draw_from(range, false, random, draws);
  for (const std::string& range : request.log_ranges()) draw_from(range, true, random, draws);
  return draws;
}

}  // namespace

SearchSpace search_space_of(const v1::StartSweepRequest& request) {
  SearchSpace space{{{}}, {{}}};
  if (!request.seeds().empty()) space.seeds = alternatives("training.seed=" + request.seeds());
  if (std::set(space.seeds.begin(), space.seeds.end()).size() < space.seeds.size())
    fail(ErrorKind::kInvalid, "--seeds {} names a seed twice", request.seeds());
  const auto cross = [&](const std::vector<Settings>& choices) {
    if (space.points.size() * choices.size() * space.seeds.size() > kMostRuns)
      fail(ErrorKind::kInvalid, "a sweep has at most {} runs", kMostRuns);
    for (const Settings& before : std::exchange(space.points, {})) {
      for (const Settings& choice : choices) {
        Settings& point = space.points.emplace_back(before);
        point.insert(point.end(), choice.begin(), choice.end());
      }
    }
  };
  for (const std::string& axis : request.grid()) cross(alternatives(axis));
  cross(draws_of(request));

  std::set<std::string> keys;
  for (const Settings* first : {&space.points.front(), &space.seeds.front()}) {
    for (const std::string& setting : *first) {
      const std::string key = setting.substr(0, setting.find('='));
      if (!keys.insert(key).second) fail(ErrorKind::kInvalid, "the sweep varies {} twice", key);
    }
  }
  if (keys.empty())
    fail(ErrorKind::kInvalid, "give --grid KEY=A,B,C, --range KEY=LOW..HIGH or --seeds A,B,C");
  return space;
}

std::string name_with(const std::string& job, const Settings& settings) {
  std::string name = job;
  for (const std::string& setting : settings)
    name.append(",").append(std::string(absl::StripPrefix(setting, "training.")));
  return as_utf8(name.substr(0, kLongestName));
}

}  // namespace muond
