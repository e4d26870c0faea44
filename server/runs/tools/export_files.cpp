#include "server/runs/tools/export_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/formats/experiment.h"
#include "common/formats/model_kind.h"
#include "core/base/fail.h"
#include "server/runs/store/model_files.h"

namespace muond {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kGenerationConfig = "generation_config.json";

// Generating must stop at the token that training put after each answer.
void stop_at(int end_of_turn, const fs::path& folder) {
  const bool has_own = fs::exists(folder / kGenerationConfig);
  if (!has_own && !fs::exists(folder / "config.json")) return;
  const Json found = Json::parse(read_file(folder / (has_own ? kGenerationConfig : "config.json")),
                                 nullptr, /*allow_exceptions=*/false);
  if (!found.is_object()) return;
  Json config = has_own ? found : Json::object();
  const Json given = found.value("eos_token_id", Json());
  Json stops = given.is_number() ? Json::array({given}) : given;
  const bool stops_there = std::count(stops.begin(), stops.end(), end_of_turn) > 0;
  if (stops_there && has_own) return;
  if (!stops_there) stops.push_back(end_of_turn);
  config["eos_token_id"] = stops;
  replace_file(folder / kGenerationConfig, config.dump(2) + "\n");
}

bool reads_bytes(const v1::Job& job) {
  const v1::Data& data = job.data();
  if (data.has_format()) return data.format() == "text";
  const auto& paths = data.mixture().empty() ? data.train() : data.mixture(0).train();
  const fs::path kind = fs::path(paths.empty() ? "" : paths[0]).extension();
  const bool may_be_text = kind != ".bin" && kind != ".idx" && kind != ".npy" && kind != ".ds";
  return kind == ".txt" || (may_be_text && job.model().vocab_size() == 256);
}

// Token b is byte b. The library's byte-level steps spell each byte as one visible character: its
// own in Latin-1 if that is visible, and else the next from U+0100 on.
void write_byte_tokenizer(const fs::path& folder) {
  Json vocabulary = Json::object();
  for (int byte = 0, spare = 0x100; byte < 0x100; ++byte) {
    const bool is_visible = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    const Json letter = Json::parse(fmt::format("\"\\u{:04x}\"", is_visible ? byte : spare++));
    vocabulary[letter.get<std::string>()] = byte;
  }
  const Json bytes{{"type", "ByteLevel"},
                   {"add_prefix_space", false},
                   {"trim_offsets", false},
                   {"use_regex", false}};
  const Json tokenizer{
      {"version", "1.0"},
      {"added_tokens", Json::array()},
      {"pre_tokenizer", bytes},
      {"decoder", bytes},
      {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}};
  const Json config{{"tokenizer_class", "PreTrainedTokenizerFast"},
                    {"model_input_names", Json::array({"input_ids", "attention_mask"})}};
  replace_file(folder / "tokenizer.json", tokenizer.dump() + "\n");
  replace_file(folder / "tokenizer_config.json", config.dump(2) + "\n");
}

}  // namespace

void add_tokenizer(const v1::Job& job, const RunFolder& run, const ScratchFolder& scratch,
                   const fs::path& folder, std::vector<std::string>& notes) {
  if (job.model().has_entry() && fs::exists(run.tokenizer())) copy_durably(run.tokenizer(), folder);
  if (!kind_of(job.model()).is_language_model) return;
  // A run of release 0.2.0 has no copies, so they are made now, of what its job names.
  const RunFolder kept(has_rules_of_0_2(job) && !fs::exists(run.tokenizer()) ? scratch / "run"
                                                                             : run.root());
  if (kept.root() != run.root()) keep_model_files(job, kept, &run);
  for (const fs::path& files : {kept.model_configs(), kept.tokenizer()}) {
    if (fs::exists(files)) copy_durably(files, folder);
  }
  for (const v1::Tokenized& source : job.data().tokenized()) {
    for (const int token : source.stop_tokens()) stop_at(token, folder);
    if (source.has_end_of_turn()) stop_at(source.end_of_turn(), folder);
  }
  if (fs::exists(folder / "tokenizer.json") || fs::exists(folder / "tokenizer_config.json")) return;
  if (job.data().has_tokenizer()) {
    notes.push_back(
        fmt::format("{} has gone, so the export has no tokenizer", job.data().tokenizer()));
  } else if (!job.model().has_from() && reads_bytes(job)) {
    write_byte_tokenizer(folder);
  }
}

}  // namespace muond
