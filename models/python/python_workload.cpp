#include <set>

#include "core/base/fail.h"
#include "core/base/stopwatch.h"
#include "models/data/token_dataset.h"
#include "models/python/interpreter.h"
#include "models/workloads.h"

namespace muond {
namespace {

using Json = nlohmann::json;

void copy_code(const Json& code, const fs::path& copy) {
  constexpr std::uintmax_t kMostBytes = 256 << 20;
  const fs::path root = code.at("root").get<std::string>();
  std::uintmax_t bytes = 0;
  for (const std::string file : code.at("files")) bytes += fs::file_size(root / file);
  if (bytes > kMostBytes) {
    refuse_key("model.entry",
               "its own modules take {} MiB, and a run copies at most {}; install "
               "the large ones as packages",
               bytes >> 20, kMostBytes >> 20);
  }
  make_directories(copy);
  for (const std::string file : code.at("files")) {
    make_directories((copy / file).parent_path());
    copy_file_durably(root / file, copy / file);
    sync_directory((copy / file).parent_path());
  }
}

// The files that decide what `transformers` loads, in the order of their names.
std::vector<InputFile> open_model_folder(const fs::path& folder) {
  std::set<fs::path> paths;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.filename() == "config.json" || path.extension() == ".safetensors" ||
        path.filename().native().starts_with("pytorch_model"))
      paths.insert(path);
  }
  if (paths.size() < 2)
    refuse_key("model.from", "{} has no weights; `model.config` alone starts from random ones",
               folder.string());
  std::vector<InputFile> files;
  files.reserve(paths.size());
  for (const fs::path& path : paths) files.emplace_back("model.from", path);
  return files;
}

std::string digest_of(const std::vector<InputFile>& files) {
  Hasher all;
  for (const InputFile& file : files) all.add(file.digest());
  return all.hex();
}

class PythonWorkload final : public Workload {
 public:
  explicit PythonWorkload(PythonSpec spec)
      : is_pretrained_(spec.from.has_value()), has_lora_(spec.has_lora) {
    if (spec.from) model_files_ = open_model_folder(*spec.from);
    const bool has_copy = fs::exists(spec.code);
    Message built = ask_python("build", {{{"job", Json::parse(spec.job)},
                                          {"copy", has_copy ? Json(spec.code) : Json()},
                                          {"trains", spec.trains}}});
    about_ = std::move(built.about);
    for (const Json& own : about_.at("parameters")) {
      parameters_.push_back({.name = own.at("name"),
                             .shape = own.at("shape"),
                             .role = parse_word<Role>(own.at("role").get<std::string>()),
                             .aliases = own.at("aliases"),
                             .frozen = own.at("frozen")});
      own.at("blocks").get_to(parameters_.back().blocks);
    }
    for (std::size_t index = 0; const std::string name : about_.at("buffers"))
      buffers_.emplace_back(name, built.tensors.at(index++));
    if (spec.keeps_code && about_.contains("code") && !has_copy)
      copy_code(about_["code"], spec.code);
    if (!spec.tokens) return;
    spec.tokens->vocab_size = about_.at("vocab_size");
    names_format_ = !spec.tokens->format.empty();
    tokens_.emplace(*spec.tokens, spec.batching);
    const auto shares = [](const ConversationCounts& own) {
      return own.conversations > own.sequences;
    };
    if (spec.trains && std::ranges::any_of(tokens_->conversations(), shares))
      ask_python("check_packing", {Json::object()});
  }

  [[nodiscard]] const std::vector<ParameterSpec>& parameters() const override {
    return parameters_;
  }
  [[nodiscard]] std::vector<std::vector<int>> stages() const override {
    return about_.at("stages");
  }

  [[nodiscard]] at::Tensor initial_values(int parameter, std::int64_t first,
                                          std::int64_t count) const override {
    return ask_python("initial_values",
                      {{{"parameter", parameter}, {"first", first}, {"count", count}}})
        .tensors.at(0);
  }
  void drop_initial_values() const override { ask_python("drop_initial_values", {Json::object()}); }
  [[nodiscard]] std::vector<std::pair<std::string, at::Tensor>> initial_buffers() const override {
    return buffers_;
  }

  [[nodiscard]] bool runs_users_code() const override { return true; }
  [[nodiscard]] std::string model_config() const override { return about_.value("config", ""); }

  // Python starts its loading processes now, before the rank holds a lock that they would inherit.
  void load_code(at::Device /*device*/) const override { ask_python("prepare", {Json::object()}); }

  [[nodiscard]] std::string data_digest() const override {
    Hasher digest;
    digest.add(about_.at("data").dump());
    for (const InputFile& file : model_files_) file.add_to_digest(digest);
    if (tokens_) tokens_->add_to_digest(digest);
    return digest.hex();
  }

  [[nodiscard]] std::string base_digest() const override {
    return is_pretrained_ && has_lora_ ? digest_of(model_files_) : "";
  }

  [[nodiscard]] std::int64_t epoch_samples() const override {
    std::int64_t most = tokens_ ? tokens_->epoch_samples() : 0;
    for (const Json& task : about_.at("data")) most = std::max<std::int64_t>(most, task.at(1));
    return most;
  }
  [[nodiscard]] std::vector<ConversationCounts> conversations() const override {
    return tokens_ ? tokens_->conversations() : std::vector<ConversationCounts>();
  }

  void read_ahead(std::int64_t micro_batch) const override {
    if (tokens_) tokens_->read_ahead(micro_batch);
  }

  [[nodiscard]] PassResult train(Pass& pass) const override {
    return run(pass.sums.empty() ? "rehearsal" : "training", pass, &TokenDataset::training_batch);
  }

  [[nodiscard]] std::int64_t validation_batches() const override {
    return tokens_ ? tokens_->validation_batches()
                   : about_.at("validation_batches").get<std::int64_t>();
  }
  [[nodiscard]] PassResult validate(Pass& pass) const override {
    return run("validation", pass, &TokenDataset::validation_batch);
  }

  [[nodiscard]] std::vector<std::string> warnings() const override {
    std::vector<std::string> all;
    if (tokens_)
      all = tokens_->warnings(is_pretrained_ && about_.at("vocab_size") > 256 && !names_format_);
    for (const std::string note : about_.at("notes")) all.push_back(note);
    return all;
  }

 private:
  PassResult run(const char* kind, Pass& pass,
                 TokenBatch (TokenDataset::*read)(std::int64_t) const) const {
    if (!std::exchange(is_bound_, true)) {
      Message own{{{"weights", pass.weights.size()}}, {pass.weights.begin(), pass.weights.end()}};
      own.tensors.insert(own.tensors.end(), pass.step.buffers.begin(), pass.step.buffers.end());
      ask_python("bind", own);
    }
    const Stopwatch reading;
    Message request{{{"kind", kind},
                     {"index", pass.index},
                     {"step", pass.step.number},
                     {"lr_muon", pass.step.lr_muon},
                     {"lr_adamw", pass.step.lr_adamw}}};
    const TokenBatch batch = tokens_ ? std::invoke(read, *tokens_, pass.index) : TokenBatch();
    if (tokens_) request.tensors = {batch.inputs, batch.targets};
    if (!batch.lengths.empty()) request.tensors.push_back(batch.positions());
    const double data_ms = reading.milliseconds();

    const Message found = ask_python("run", request, &pass);
    PassResult result{.loss = found.tensors.at(0),
                      .targets = found.about.at("count"),
                      .data_ms = data_ms + found.about.at("data_ms").get<double>()};
    // JSON has no NaN, so the scalars come as a tensor.
    const auto* logged = found.tensors.at(1).const_data_ptr<double>();
    for (const std::string name : found.about.at("scalars")) {
      result.scalars[name] = {logged[0], logged[1]};
      logged += 2;
    }
    for (std::size_t place = 2; const int buffer : found.about.at("buffers"))
      result.buffers[buffer] = found.tensors.at(place++);
    result.log_loss_of(batch.source);
    return result;
  }

  bool is_pretrained_;
  bool has_lora_;
  bool names_format_ = false;
  std::vector<InputFile> model_files_;
  Json about_;
  std::vector<ParameterSpec> parameters_;
  std::vector<std::pair<std::string, at::Tensor>> buffers_;
  std::optional<TokenDataset> tokens_;
  // Whether the module's tensors are the rank's own yet.
  mutable bool is_bound_ = false;
};

}  // namespace

std::unique_ptr<Workload> make_python_workload(PythonSpec spec) {
  return std::make_unique<PythonWorkload>(std::move(spec));
}

std::string transformers_digest(const fs::path& folder) {
  return digest_of(open_model_folder(folder));
}

void export_through_transformers(const std::string& job, const std::string& model_config,
                                 const std::string& options, bool reads_base,
                                 const fs::path& folder) {
  ask_python("export", {{{"job", Json::parse(job)},
                         {"config", model_config},
                         {"options", Json::parse(options)},
                         {"reads_base", reads_base},
                         {"folder", folder}}});
}

}  // namespace muond
