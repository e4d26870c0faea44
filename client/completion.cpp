#include "client/completion.h"

#include <CLI/App.hpp>
#include <iostream>

#include "client/requests.h"
#include "common/formats/keys.h"
#include "core/base/fail.h"

namespace muond {
namespace {

using Words = std::vector<std::string>;

constexpr std::pair<std::string_view, std::string_view> kScripts[]{
#include "completion_scripts.inc"
};

// `assignment` is KEY=START.
Words values_of(const google::protobuf::FieldDescriptor& field, const std::string& assignment) {
  const v1::Key& key = key_of(field);
  const std::string start = assignment.substr(0, assignment.find('=') + 1);
  Words values;
  for (const std::string& choice : key.choices()) values.push_back(start + choice);
  if (!key.path()) return values;
  const fs::path folder = fs::path(assignment.substr(start.size())).parent_path();
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(folder.empty() ? "." : folder, unreadable)) {
    values.push_back(start + (folder / entry.path().filename()).string() +
                     (entry.is_directory(unreadable) ? "/" : ""));
  }
  return values;
}

// The keys of the block that `typed` has reached, each ending in "." or "=", or a key's values.
Words job_keys(const std::string& typed) {
  const google::protobuf::Descriptor* block = v1::Job::descriptor();
  std::size_t start = 0;
  for (std::size_t end = 0; (end = typed.find_first_of(".=", start)) != std::string::npos;
       start = end + 1) {
    const auto* field = block->FindFieldByName(typed.substr(start, end - start));
    if (field != nullptr && typed[end] == '=') return values_of(*field, typed);
    if (field == nullptr || field->message_type() == nullptr) return {};
    block = field->message_type();
  }
  Words keys;
  for (int index = 0; index < block->field_count(); ++index) {
    const auto& field = *block->field(index);
    const bool is_block = field.message_type() != nullptr && !field.is_repeated() &&
                          field.message_type()->file() == block->file();
    keys.push_back(fmt::format("{}{}{}", typed.substr(0, start), std::string(field.name()),
                               is_block || field.is_map() ? '.' : '='));
  }
  return keys;
}

Words run_ids() {
  Words ids;
  try {
    const auto listed = Connection().call(&commands::Stub::ListRuns, v1::ListRunsRequest());
    for (const v1::Run& run : listed.runs()) ids.push_back(run.id());
  } catch (const Error&) {
    return {};  // The command itself will say why.
  }
  return ids;
}

Words states() {
  Words names;
  for (int state = v1::Run::queued; state <= v1::Run::State_MAX; ++state) {
    names.emplace_back(v1::Run::State_Name(static_cast<v1::Run::State>(state)));
  }
  return names;
}

Words flags_of(const CLI::App& command) {
  Words flags;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
  }
  return flags;
}

Words candidates(const CLI::App& app, const Words& words) {
  const std::string& typed = words.back();
  Words names;
  const CLI::App* command = &app;
  for (const CLI::App* subcommand : app.get_subcommands({})) {
    names.push_back(subcommand->get_name());
    if (words.size() > 1 && subcommand->get_name() == words.front()) command = subcommand;
  }
  if (typed.starts_with('-')) return flags_of(*command);
  if (words.size() == 1) return names;

  const auto takes_value = [&](const std::string& word) {
    const CLI::Option* option =
        word.starts_with("--") ? command->get_option_no_throw(word) : nullptr;
    return option != nullptr && option->get_items_expected_max() > 0;
  };
  const std::string& before = words[words.size() - 2];
  if (before == "--set" || before == "--grid" || before.ends_with("-range")) return job_keys(typed);
  if (before == "--format") return {"csv", "jsonl"};
  if (before == "--state") return states();
  if (takes_value(before)) return {};
  if (command->get_name() == "completion") return {"bash", "fish", "zsh"};

  int operands = 0;
  for (std::size_t i = 1; i + 1 < words.size(); ++i) {
    operands += !words[i].starts_with('-') && !takes_value(words[i - 1]) ? 1 : 0;
  }
  const CLI::Option* run = command->get_option_no_throw("RUN");
  return run != nullptr && operands < run->get_items_expected_max() ? run_ids() : Words();
}

}  // namespace

Words complete(const CLI::App& app, const Words& words) {
  Words found = candidates(app, words);
  std::erase_if(found, [&](const std::string& word) { return !word.starts_with(words.back()); });
  return found;
}

int commands::completion(const Arguments& arguments) {
  for (const auto& [name, script] : kScripts) {
    if (name != "muonctl." + arguments.shell) continue;
    std::cout << script;
    return 0;
  }
  fail(ErrorKind::kInvalid, "SHELL takes bash, zsh or fish, not \"{}\"", arguments.shell);
}

}  // namespace muond
