#pragma once

#include <fmt/format.h>

#include <map>
#include <string>
#include <utility>

namespace muond {

// Where each key of a document was given, so that any later check can point there.
class Origins {
 public:
  explicit Origins(std::string source) : source_(std::move(source)) {}

  [[nodiscard]] const std::string& source() const { return source_; }

  // `key` is dotted, as in "training.routes[0].to", and `place` is "FILE:LINE" or "--set".
  void record(const std::string& key, std::string place) { places_[key] = std::move(place); }

  // The place of `key`, or else of the nearest block around it.
  [[nodiscard]] const std::string& place_of(std::string key) const;

  // Throws kInvalid as "PLACE: KEY: problem".
  template <typename... Args>
  [[noreturn]] void refuse(const std::string& key, fmt::format_string<Args...> format,
                           Args&&... args) const {
    refuse_with(key, fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  [[noreturn]] void refuse_with(const std::string& key, const std::string& problem) const;

  std::string source_;
  std::map<std::string, std::string> places_;
};

[[nodiscard]] inline std::string child_key(const std::string& parent, std::string_view name) {
  return parent.empty() ? std::string(name) : fmt::format("{}.{}", parent, name);
}

}  // namespace muond
