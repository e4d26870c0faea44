// libFuzzer targets for the parsers that this project wrote; $FUZZ_TARGET chooses one. A parser may
// refuse its input with an Error. Any other exception is a finding, and so is a broken property.

#include <fcntl.h>
#include <fmt/format.h>

#include <iostream>

#include "common/formats/checkpoint_folder.h"
#include "common/formats/daemon_home.h"
#include "common/formats/json.h"
#include "common/formats/text_file.h"
#include "core/base/error.h"
#include "models/data/safetensors.h"
#include "models/data/token_file.h"
#include "server/job/resolve_job.h"

namespace muond {
namespace {

constexpr const char* kJob = R"(model: {type: llama, hidden_size: 32, intermediate_size: 64,
        num_hidden_layers: 1, num_attention_heads: 4}
data: {train: text.txt, sequence_length: 8}
training: {steps: 100, batch_size: 12}
)";

void expect(bool holds, std::string_view property) {
  if (holds) return;
  std::cerr << "broken: " << property << "\n";
  std::abort();
}

// In the working folder.
fs::path write(const char* name, std::string_view bytes) {
  File(name, O_WRONLY | O_CREAT | O_TRUNC).write(bytes);
  return fs::absolute(name);
}

std::string resolved(const std::string& text, const std::vector<std::string>& overrides = {}) {
  v1::JobSource source;
  source.set_yaml(text);
  source.set_path(fs::absolute("job.yaml"));
  source.mutable_overrides()->set_directory(fs::current_path());
  for (const std::string& assignment : overrides) source.mutable_overrides()->add_set(assignment);
  return to_json(resolve_job(WrittenJob::read(source), /*has_gpus=*/false).job, 1);
}

// A resume and a resubmitted job.json rest on this.
void expect_stable(const std::string& job) {
  try {
    expect(resolved(job) == job, "a resolved job resolves to itself:\n" + job + resolved(job));
  } catch (const Error& error) {
    expect(false, fmt::format("a resolved job is accepted: {}\n{}", error.what(), job));
  }
}

void job(const std::string& input) { expect_stable(resolved(input)); }

// An assignment per line.
void overrides(const std::string& input) {
  check_settings_text(input, "--set");
  std::vector<std::string> lines;
  std::istringstream stream(input);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  expect_stable(resolved(kJob, lines));
}

void model_config(const std::string& input) {
  write("config.json", input);
  expect_stable(resolved(kJob, {"model=null", "model.from=."}));
}

void safetensors(const std::string& input) {
  const SafetensorsFile file("", write("weights.safetensors", input));
  for (const auto& [name, entry] : file.entries()) {
    const auto count = static_cast<std::int64_t>(entry.size / at::elementSize(entry.type));
    expect(SafetensorsFile::read(entry, 0, count).view(entry.shape).numel() == count,
           "a tensor has its shape");
  }
}

// Also under a right checksum, which no mutation would find.
void manifest(const std::string& input) {
  write("manifest.json", input);
  try {
    std::ignore = verify_checkpoint(".");
  } catch (const Error&) {
    v1::Manifest parsed;
    from_json(input, "input", parsed);
    write_manifest(".", parsed, FileSystem::real());
  }
  try {
    std::ignore = read_manifest(".");
  } catch (const Error& error) {
    expect(false, fmt::format("a written manifest can be read: {}", error.what()));
  }
  std::ignore = verify_checkpoint(".");
}

// The first byte chooses the kind of file.
void tokens(const std::string& input) {
  if (input.empty()) return;
  const std::string_view rest = std::string_view(input).substr(1);
  fs::path path;
  if (input[0] == 'm') {
    write("megatron.idx", rest);
    path = write("megatron.bin", std::string(64, '\0'));
  } else {
    path = write(input[0] == 'n' ? "tokens.npy" : "tokens.bin", rest);
  }
  constexpr std::int64_t kVocabulary = 50'000;
  const TokenFile file("data.train", path, "", kVocabulary);
  std::vector<std::int64_t> all(file.size());
  file.read(0, all);
  expect(std::ranges::min(all) >= 0 && std::ranges::max(all) < kVocabulary,
         "tokens lie within the vocabulary");
}

}  // namespace
}  // namespace muond

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const auto target = std::map<std::string, void (*)(const std::string&)>{
      {"job", muond::job},
      {"overrides", muond::overrides},
      {"model_config", muond::model_config},
      {"safetensors", muond::safetensors},
      {"manifest", muond::manifest},
      {"tokens", muond::tokens}}.at(muond::environment_variable("FUZZ_TARGET").value_or("job"));
  try {
    target({reinterpret_cast<const char*>(data), size});
  } catch (const muond::Error&) {
    return 0;
  }
  return 0;
}
