#include "server/runs/export_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/base/fail.h"
#include "core/base/file.h"

namespace muond {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kGenerationConfig = "generation_config.json";

void copy_if_present(const fs::path& from, const fs::path& to) {
  if (fs::exists(from)) replace_file(to, read_file(from));
}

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

}  // namespace

void add_tokenizer(const v1::Job& job, const fs::path& folder, std::vector<std::string>& notes) {
  const v1::Model& model = job.model();
  if (!model.has_hidden_size() && model.type() != "transformers") return;
  if (model.has_from())
    copy_if_present(fs::path(model.from()) / kGenerationConfig, folder / kGenerationConfig);
  for (const v1::Tokenized& source : job.data().tokenized()) {
    if (source.has_end_of_turn()) stop_at(source.end_of_turn(), folder);
  }

  fs::path source = job.data().has_tokenizer() ? job.data().tokenizer() : model.from();
  if (source.empty()) return;
  for (const std::string& path : {source.native(), job.data().chat_template()}) {
    if (!path.empty() && !fs::exists(path))
      notes.push_back(fmt::format("{} has gone, so the export has no {}", path,
                                  path == source ? "tokenizer" : "template of its own"));
  }
  if (fs::is_regular_file(source)) {
    copy_if_present(source, folder / "tokenizer.json");
    source = source.filename() == "tokenizer.json" ? source.parent_path() : source;
  }
  for (const char* name : {"added_tokens.json", "chat_template.jinja", "chat_template.json",
                           "merges.txt", "special_tokens_map.json", "tokenizer.json",
                           "tokenizer.model", "tokenizer_config.json", "vocab.json"}) {
    copy_if_present(source / name, folder / name);
  }
  copy_if_present(job.data().chat_template(), folder / "chat_template.jinja");
}

}  // namespace muond
