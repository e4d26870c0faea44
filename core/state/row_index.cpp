#include "core/state/row_index.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <charconv>

#include "core/base/join_words.h"
#include "core/base/require.h"

namespace muond {

void RowIndex::add(const std::string& key, at::IntArrayRef shape, Read read) {
  const std::size_t slash = key.rfind('/');
  std::int64_t first_row = -1;
  std::from_chars(key.data() + (slash + 1), key.data() + key.size(), first_row);
  require(slash != std::string::npos && first_row >= 0 && shape.size() == 2, key,
          " is no part of an optimizer's state");
  kinds_.insert(key.substr(0, key.find('/')));
  parts_[key.substr(0, slash)][first_row * shape[1]] = {shape[0], shape[1], std::move(read)};
}

void RowIndex::rename(std::string_view from, std::string_view to) {
  const std::string start = join_words(from, "/");
  for (auto entry = parts_.lower_bound(start);
       entry != parts_.end() && entry->first.starts_with(start); entry = parts_.erase(entry)) {
    parts_[join_words(to, entry->first.substr(from.size()))] = std::move(entry->second);
  }
}

std::vector<std::string> RowIndex::kinds_of(const std::string& parameter) const {
  std::vector<std::string> kinds(kinds_.begin(), kinds_.end());
  std::erase_if(kinds, [&](const std::string& kind) { return extent(kind, parameter).first == 0; });
  return kinds;
}

std::pair<std::int64_t, std::int64_t> RowIndex::extent(std::string_view kind,
                                                       const std::string& parameter) const {
  const auto stored = parts_.find(join_words(kind, "/", parameter));
  if (stored == parts_.end()) return {};
  const auto& [start, last] = *stored->second.rbegin();
  return {start / std::max<std::int64_t>(1, last.cols) + last.rows, last.cols};
}

bool RowIndex::walk(std::string_view kind, const std::string& parameter, std::int64_t first,
                    std::int64_t count, const Visit& visit) const {
  const auto stored = parts_.find(join_words(kind, "/", parameter));
  for (const std::int64_t end = first + count; first < end;) {
    if (stored == parts_.end() || stored->second.begin()->first > first) return false;
    const auto& [start, part] = *std::prev(stored->second.upper_bound(first));
    const std::int64_t taken = std::min(end, start + part.rows * part.cols) - first;
    if (taken <= 0) return false;
    visit(part, first - start, taken);
    first += taken;
  }
  return true;
}

bool RowIndex::covers(std::string_view kind, const std::string& parameter, std::int64_t first,
                      std::int64_t count) const {
  return walk(kind, parameter, first, count, [](const Part&, std::int64_t, std::int64_t) {});
}

void RowIndex::reorder(const std::string& parameter, const ElementOrder& from,
                       const ElementOrder& to) {
  if (from != to) orders_[parameter] = {from, to};
}

at::Tensor RowIndex::read(std::string_view kind, const std::string& parameter, std::int64_t first,
                          std::int64_t count) const {
  const auto orders = orders_.find(parameter);
  if (std::exchange(reordered_, parameter) != parameter) reordered_kinds_.clear();
  if (orders == orders_.end()) return read_as_stored(kind, parameter, first, count);
  const auto& [from, to] = orders->second;
  at::Tensor& whole = reordered_kinds_[std::string(kind)];
  if (!whole.defined()) {
    const std::int64_t elements = c10::multiply_integers((from.moves_elements() ? from : to).shape);
    whole = read_as_stored(kind, parameter, 0, elements);
    if (from.moves_elements()) from.to_stored(whole.clone(), whole);
    if (to.moves_elements()) to.to_rows(whole.clone(), whole);
  }
  return whole.narrow(0, first, count).clone();
}

at::Tensor RowIndex::read_as_stored(std::string_view kind, const std::string& parameter,
                                    std::int64_t first, std::int64_t count) const {
  at::Tensor values = at::empty({count}, at::kFloat);
  std::int64_t done = 0;
  const auto copy = [&](const Part& part, std::int64_t offset, std::int64_t taken) {
    values.narrow(0, std::exchange(done, done + taken), taken).copy_(part.read(offset, taken));
  };
  if (!walk(kind, parameter, first, count, copy))
    throw Error(ErrorKind::kDamaged,
                join_words("the state lacks part of the ", kind, " of ", parameter));
  return values;
}

}  // namespace muond
