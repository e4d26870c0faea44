#include "worker/train/generation.h"

#include "common/formats/text_file.h"
#include "core/base/fail.h"
#include "models/data/token_dataset.h"

namespace muond {

Generator::Generator(const v1::Job& job, const Workload& workload, const fs::path& tokenizer)
    : workload_(workload),
      keys_(job.training().samples()),
      context_(job.data().sequence_length()),
      stop_tokens_(job.model().eos_token_id().begin(), job.model().eos_token_id().end()) {
  if (keys_.prompts().empty()) return;
  if (job.data().has_tokenizer()) {
    // A job in the foreground has no copy.
    vocabulary_ =
        Vocabulary::in_folder(fs::exists(tokenizer) ? tokenizer : fs::path(job.data().tokenizer()));
    for (const v1::Prompt& prompt : job.data().prompts())
      prompts_.emplace_back(prompt.tokens().begin(), prompt.tokens().end());
    for (const v1::Tokenized& source : job.data().tokenized())
      stop_tokens_.insert(source.stop_tokens().begin(), source.stop_tokens().end());
    return;
  }
  if (!workload.tokens()->reads_bytes())
    refuse_key("training.samples", "needs data.tokenizer, since the data is tokens and not bytes");
  vocabulary_ = Vocabulary::of_bytes();
  for (const std::string& prompt : keys_.prompts()) {
    std::vector<std::int64_t>& tokens = prompts_.emplace_back();
    for (const char byte : prompt) tokens.push_back(static_cast<unsigned char>(byte));
    if (const int size = job.model().vocab_size(); size > 0 && std::ranges::max(tokens) >= size)
      refuse_key("training.samples", "a prompt has a byte outside model.vocab_size ({})", size);
  }
}

bool Generator::add_samples(Engine& engine, Communicator& comm,
                            const std::function<bool()>& interrupted, v1::Evaluation& found) const {
  std::vector<std::string> texts;
  while (texts.size() < prompts_.size()) {
    const std::size_t own = texts.size() + comm.rank();
    std::int64_t goes_on = own < prompts_.size() ? 1 : 0;
    std::vector<std::int64_t> tokens = goes_on > 0 ? prompts_[own] : std::vector<std::int64_t>();
    const std::size_t given = tokens.size();
    for (int count = 0; count < keys_.max_tokens() && sum(comm, {&goes_on, 1})[0] > 0; ++count) {
      if (interrupted()) return false;
      engine.with_weights([&](Pass& pass) {
        if (goes_on == 0) return;
        const auto seen = std::span(tokens).last(std::min(context_, tokens.size()));
        const std::int64_t next = workload_.next_token(pass, seen);
        stop_tokens_.contains(next) ? void(goes_on = 0) : tokens.push_back(next);
      });
    }
    for (std::string& text : all_gather(comm, vocabulary_.decode(std::span(tokens).subspan(given))))
      texts.push_back(std::move(text));
  }
  for (int index = 0; index < std::ssize(prompts_); ++index) {
    v1::TextSamples::Text& sample = *found.add_samples();
    sample.set_name(keys_.prompts(index));
    sample.set_text(as_utf8(texts[index]));
  }
  return true;
}

}  // namespace muond
