#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <set>
#include <string>

#include "core/sharding/element_order.h"

namespace muond {

// Finds any range of saved rows, whichever ranks saved them and wherever they lie.
class RowIndex {
 public:
  // Returns `count` of a stored tensor's elements from `first` on.
  using Read = std::function<at::Tensor(std::int64_t first, std::int64_t count)>;

  // `key` is "KIND/PARAMETER/FIRST", to which a checkpoint's shard adds ":END". `shape` is that of
  // the stored rows. Throws kInvalid for anything else.
  void add(const std::string& key, at::IntArrayRef shape, Read read);

  // Wherever a parameter has rows of the kind `from`, they take the place of those of the kind
  // `to`.
  void rename(std::string_view from, std::string_view to);

  // From now on, `read` gives in the order `to` what is stored for this parameter in the order
  // `from`. It then holds one such parameter whole at a time.
  void reorder(const std::string& parameter, const ElementOrder& from, const ElementOrder& to);

  // The kinds of which there are rows for this parameter.
  [[nodiscard]] std::vector<std::string> kinds_of(const std::string& parameter) const;

  // The rows and the columns that the stored parts span, or zeros if there is none.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> extent(std::string_view kind,
                                                             const std::string& parameter) const;

  // Both take a range of elements. `read` gives FP32 on the CPU, and throws kDamaged for a gap.
  [[nodiscard]] bool covers(std::string_view kind, const std::string& parameter, std::int64_t first,
                            std::int64_t count) const;
  [[nodiscard]] at::Tensor read(std::string_view kind, const std::string& parameter,
                                std::int64_t first, std::int64_t count) const;

 private:
  struct Part {
    std::int64_t rows;
    std::int64_t cols;
    Read read;
  };
  using Visit = std::function<void(const Part&, std::int64_t offset, std::int64_t count)>;

  // Visits the range's parts in order. Returns false at a gap.
  [[nodiscard]] bool walk(std::string_view kind, const std::string& parameter, std::int64_t first,
                          std::int64_t count, const Visit& visit) const;

  [[nodiscard]] at::Tensor read_as_stored(std::string_view kind, const std::string& parameter,
                                          std::int64_t first, std::int64_t count) const;

  // By "KIND/PARAMETER", then by first element.
  std::map<std::string, std::map<std::int64_t, Part>> parts_;
  std::set<std::string> kinds_;
  std::map<std::string, std::pair<ElementOrder, ElementOrder>> orders_;
  // The parameter that was last reordered, and its tensors by kind.
  mutable std::string reordered_;
  mutable std::map<std::string, at::Tensor, std::less<>> reordered_kinds_;
};

}  // namespace muond
