#include <c10/util/accumulate.h>

#include <regex>

#include "core/base/fail.h"
#include "models/data/safetensors.h"
#include "models/workloads.h"

namespace muond {
namespace {

constexpr std::string_view kWeightPrefix = "param/";

class ReplayWorkload final : public Workload {
 public:
  explicit ReplayWorkload(const fs::path& file) : file_("model.from", file) {
    std::int64_t elements = 0;
    for (const auto& [key, entry] : file_.entries()) {
      if (!key.starts_with(kWeightPrefix)) continue;
      parameters_.push_back({key.substr(kWeightPrefix.size()), entry.shape, Role::kUndeclared, {}});
      elements += c10::multiply_integers(entry.shape);
    }
    if (elements == 0) {
      refuse_key("model.from", "{} has no weights; name them param/NAME", file.string());
    }
    for (const auto& [key, entry] : file_.entries()) {
      if (key.starts_with("grad/")) check_gradient(file.string(), key, entry);
    }
  }

  [[nodiscard]] const std::vector<ParameterSpec>& parameters() const override {
    return parameters_;
  }

  [[nodiscard]] at::Tensor initial_values(int parameter, std::int64_t first,
                                          std::int64_t count) const override {
    return SafetensorsFile::read(*find_weight(parameters_[parameter].name), first, count);
  }

  [[nodiscard]] std::string data_digest() const override {
    Hasher digest;
    file_.file().add_to_digest(digest);
    return digest.hex();
  }

  [[nodiscard]] PassResult train(Pass& pass) const override {
    for (int i = 0; i < std::ssize(parameters_); ++i) {
      const at::Tensor& weight = pass.weights[i];
      const auto* entry = find(fmt::format("grad/{}/{}", pass.index + 1, parameters_[i].name));
      if (entry == nullptr || !weight.requires_grad()) continue;
      pass.add_gradient(i, SafetensorsFile::read(*entry, 0, weight.numel()).to(weight.device()));
    }
    return {};
  }

 private:
  [[nodiscard]] const SafetensorsFile::Entry* find(const std::string& key) const {
    const auto found = file_.entries().find(key);
    return found == file_.entries().end() ? nullptr : &found->second;
  }

  [[nodiscard]] const SafetensorsFile::Entry* find_weight(const std::string& name) const {
    return find(std::string(kWeightPrefix) + name);
  }

  // A gradient that no step would look up would otherwise count as absent, in silence.
  void check_gradient(const std::string& path, const std::string& key,
                      const SafetensorsFile::Entry& gradient) const {
    static const std::regex prefix("^grad/[1-9][0-9]{0,17}/");
    std::smatch match;
    if (!std::regex_search(key, match, prefix, std::regex_constants::match_continuous)) {
      refuse_key("model.from", "{} in {} is not grad/STEP/NAME, with steps from 1", key, path);
    }
    const auto* weight = find_weight(match.suffix());
    if (weight == nullptr) {
      refuse_key("model.from", "{} has {} but no param/{}", path, key, match.suffix().str());
    }
    if (weight->shape != gradient.shape) {
      refuse_key("model.from", "{} in {} has shape {}, but its parameter has {}", key, path,
                 shape_text(gradient.shape), shape_text(weight->shape));
    }
  }

  SafetensorsFile file_;
  std::vector<ParameterSpec> parameters_;
};

}  // namespace

std::unique_ptr<Workload> make_replay_workload(const fs::path& file) {
  return std::make_unique<ReplayWorkload>(file);
}

}  // namespace muond
