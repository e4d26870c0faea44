#include "models/data/vocabulary.h"

#include <fmt/format.h>

#include <array>
#include <functional>

#include "models/data/json_input.h"

namespace muond {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t kMostTokens = 1 << 24;
constexpr int kBytes = 0x100;

bool has_step(const Json& decoder, const std::string& type) {
  if (!decoder.is_object()) return false;
  const Json steps = decoder.value("decoders", Json::array());
  return decoder.value("type", "") == type ||
         std::any_of(steps.begin(), steps.end(),
                     [&](const Json& step) { return has_step(step, type); });
}

// Byte-level BPE spells each byte as one visible character: its own in Latin-1 if that is visible,
// and else the next from U+0100 on. Each takes one or two bytes of UTF-8.
std::string from_byte_level(const std::string& token) {
  static const std::array<char, 2UL * kBytes> byte_of = [] {
    std::array<char, 2UL * kBytes> table{};
    for (int byte = 0, spare = kBytes; byte < kBytes; ++byte) {
      const bool is_visible = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      table.at(is_visible ? byte : spare++) = static_cast<char>(byte);
    }
    return table;
  }();
  std::string bytes;
  for (std::size_t at = 0; at < token.size(); ++at) {
    unsigned letter = static_cast<unsigned char>(token[at]);
    if (letter >= 0xc8) return token;
    if (letter >= 0xc0) letter = (letter & 0x1f) << 6 | (token[++at] & 0x3f);
    bytes += byte_of.at(letter);
  }
  return bytes;
}

std::string from_sentence_piece(std::string token) {
  if (token.size() == 6 && token.starts_with("<0x") && token.ends_with('>'))
    return {static_cast<char>(std::strtol(token.c_str() + 1, nullptr, 16))};
  constexpr std::string_view kSpace = "\u2581";
  for (std::size_t at = 0; (at = token.find(kSpace, at)) != std::string::npos;)
    token.replace(at, kSpace.size(), " ");
  return token;
}

std::string from_word_piece(const std::string& token) {
  return token.starts_with("##") ? token.substr(2) : " " + token;
}

}  // namespace

Vocabulary Vocabulary::of_bytes() {
  Vocabulary found;
  for (int byte = 0; byte < kBytes; ++byte) found.pieces_.emplace_back(1, static_cast<char>(byte));
  return found;
}

Vocabulary Vocabulary::in_folder(const fs::path& folder) {
  Vocabulary found;
  if (!fs::exists(folder / "tokenizer.json")) return found;
  const auto set = [&](std::int64_t token, std::string bytes) {
    if (token < 0 || token >= kMostTokens) return;
    if (token >= std::ssize(found.pieces_)) found.pieces_.resize(token + 1);
    found.pieces_[token] = std::move(bytes);
  };
  try {
    const Json tokenizer = parse_json_input(read_file(folder / "tokenizer.json"));
    const Json& decoder = tokenizer.at("decoder");
    std::function<std::string(const std::string&)> bytes_of = from_sentence_piece;
    if (has_step(decoder, "ByteLevel")) bytes_of = from_byte_level;
    if (has_step(decoder, "WordPiece")) bytes_of = from_word_piece;
    const Json& vocabulary = tokenizer.at("model").at("vocab");
    for (std::int64_t place = 0; const auto& entry : vocabulary.items()) {
      vocabulary.is_array() ? set(place++, bytes_of(entry.value().at(0)))
                            : set(entry.value(), bytes_of(entry.key()));
    }
    for (const Json& added : tokenizer.at("added_tokens")) set(added.at("id"), added.at("content"));
  } catch (const Json::exception&) {
    return {};
  }
  return found;
}

std::string Vocabulary::decode(std::span<const std::int64_t> tokens) const {
  std::string text;
  for (const std::int64_t token : tokens) {
    const bool is_known = token < std::ssize(pieces_) && !pieces_[token].empty();
    text += is_known ? pieces_[token] : fmt::format("[{}]", token);
  }
  return text;
}

}  // namespace muond
