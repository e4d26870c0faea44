#include "models/data/token_file.h"

#include <algorithm>
#include <cstring>
#include <regex>

#include "core/base/fail.h"

namespace muond {
namespace {

constexpr std::int32_t kShardMagic16 = 20240520;
constexpr std::int32_t kShardMagic32 = 20240801;
constexpr std::int64_t kShardHeaderBytes = 1024;
constexpr std::int64_t kMegatronHeaderBytes = 34;
constexpr std::int64_t kProbedBytes = 1 << 14;

// Reads a little-endian number, or 0 past the end.
template <typename Number>
Number load(const InputFile& file, std::int64_t offset) {
  Number number = 0;
  if (offset + std::int64_t{sizeof number} <= file.size())
    file.read(offset, std::span(reinterpret_cast<char*>(&number), sizeof number));
  return number;
}

template <typename Unsigned>
void widen(std::string_view bytes, bool is_signed, std::span<std::int64_t> tokens) {
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    Unsigned raw = 0;
    std::memcpy(&raw, bytes.data() + i * sizeof raw, sizeof raw);
    tokens[i] =
        is_signed ? static_cast<std::make_signed_t<Unsigned>>(raw) : static_cast<std::int64_t>(raw);
  }
}

}  // namespace

TokenFile::TokenFile(std::string key, fs::path path, const std::string& format,
                     std::int64_t vocab_size)
    : key_(std::move(key)), path_(std::move(path)), vocab_size_(vocab_size), file_(key_, path_) {
  find_tokens(format);
  const std::int64_t bytes = file_.size() - start_;
  if (bytes == 0) refuse("holds no tokens");
  if (bytes % type_.bytes != 0) {
    refuse(fmt::format("is cut short: its {} bytes are no whole number of {}-byte tokens", bytes,
                       type_.bytes));
  }
  if (!type_.is_signed && type_.bytes < 4 && vocab_size >= 1 << (8 * type_.bytes)) return;
  std::vector<std::int64_t> checked;
  file_.sample_blocks(start_, [&](std::int64_t offset, std::int64_t count) {
    checked.resize(count / type_.bytes);
    read((offset - start_) / type_.bytes, checked);
  });
}

void TokenFile::refuse(const std::string& problem) const {
  refuse_key(key_, "{} {}", path_.string(), problem);
}

void TokenFile::require_tokens(std::uint64_t count) const {
  const auto held = static_cast<std::uint64_t>(size());
  if (held == count) return;
  refuse(fmt::format("{}: it should hold {} tokens, and holds {}",
                     held < count ? "is cut short" : "is too long", count, held));
}

void TokenFile::find_tokens(const std::string& format) {
  const fs::path extension = path_.extension();
  const fs::path index = fs::path(path_).replace_extension(".idx");
  const auto magic = load<std::int32_t>(file_, 0);
  if (!format.empty()) {
    type_.bytes = format == "text" ? 1 : std::stoi(format.substr(4)) / 8;
  } else if (extension == ".npy") {
    find_after_npy_header();
  } else if (extension == ".bin" && fs::exists(index)) {
    find_by_megatron_index(index);
  } else if (magic == kShardMagic16 || magic == kShardMagic32) {
    find_after_shard_header();
  } else if (extension == ".ds" && fs::exists(path_.string() + ".index")) {
    find_by_datatrove_index(path_.string() + ".index");
  } else if (extension == ".bin" || extension == ".ds") {
    type_.bytes = 2;
    check_not_wider();
  } else if (std::ranges::count(std::array{".gz", ".zst", ".xz", ".bz2", ".parquet"}, extension) >
             0) {
    refuse(
        "is compressed, so it is neither text nor tokens; unpack it, or give data.tokenizer, which "
        "reads it");
  } else if (extension == ".arrow") {
    refuse(
        "holds records, as a folder that `datasets` saved does; give data.tokenizer, which reads "
        "it");
  } else if (std::ranges::count(std::array{".safetensors", ".pkl", ".pt"}, extension) > 0) {
    refuse("is neither text nor tokens, going by its name; name the files that are, with a glob");
  } else if (file_.read(0, kProbedBytes).find('\0') != std::string::npos) {
    doubt_ =
        "has zero bytes, as tokens and UTF-16 do; say what it holds with `data.format`, or save it "
        "as UTF-8";
  }
}

// Two tokens of 16 bits, read as one of 32, are almost never within the vocabulary.
void TokenFile::check_not_wider() const {
  const std::string start = file_.read(0, kProbedBytes);
  std::vector<std::int64_t> wide(start.size() / 4);
  widen<std::uint32_t>(start, false, wide);
  if (wide.size() < 16 || file_.size() % 4 != 0) return;
  if (const std::int64_t most = std::ranges::max(wide); most > 0 && most < vocab_size_) {
    bool has_high_half = false;
    for (std::size_t index = 1; index < wide.size(); index += 2) has_high_half |= wide[index] != 0;
    if (!has_high_half)
      refuse(
          "has no header, and its tokens seem to have 64 bits; save them with `numpy.save`, or as "
          "uint32 and with `data.format: uint32`");
    refuse(
        "has no header, and its tokens seem to have 32 bits; say which with `data.format: uint32` "
        "or `uint16`");
  }
}

// The index has the end of each document, so its last number is the count of tokens.
void TokenFile::find_by_datatrove_index(const fs::path& index_path) {
  const InputFile& index = index_.emplace(key_, index_path);
  const auto count = load<std::uint64_t>(index, std::max<std::int64_t>(0, index.size() - 8));
  type_.bytes = static_cast<std::uint64_t>(file_.size()) > 2 * count ? 4 : 2;
  require_tokens(count);
}

void TokenFile::find_after_shard_header() {
  const bool wide = load<std::int32_t>(file_, 0) == kShardMagic32;
  const auto version = load<std::int32_t>(file_, 4);
  const auto count = load<std::uint32_t>(file_, 8);
  if (file_.size() < kShardHeaderBytes) refuse("is cut short within its header");
  if (version != (wide ? 7 : 1))
    refuse(fmt::format("is an llm.c shard of the unknown version {}", version));
  start_ = kShardHeaderBytes;
  type_.bytes = wide ? 4 : 2;
  require_tokens(count);
}

void TokenFile::find_after_npy_header() {
  constexpr std::int64_t kLongestHeader = 4096;
  if (file_.read(0, 6) != "\x93NUMPY")
    refuse(
        "is no NumPy array; if it holds bare tokens, say so with `data.format: uint16` or "
        "`uint32`");
  const bool is_first_version = load<std::uint8_t>(file_, 6) == 1;
  const std::int64_t start = is_first_version ? 10 : 12;
  const std::int64_t length =
      is_first_version ? load<std::uint16_t>(file_, 8) : load<std::uint32_t>(file_, 8);
  if (length > kLongestHeader || start + length > file_.size())
    refuse("is cut short within its header");
  const std::string header = file_.read(start, length);
  start_ = start + length;

  static const std::regex layout(
      R"('descr': *'[<|]([iu])([1248])', *'fortran_order': *False, *'shape': *\((\d{1,18}), *(\d{0,9})\))");
  std::smatch match;
  if (!std::regex_search(header, match, layout)) {
    refuse("must hold little-endian integers in one or two dimensions, in C order");
  }
  type_ = {std::stoi(match[2]), match[1] == "i"};
  require_tokens(std::stoull(match[3]) * (match[4].length() > 0 ? std::stoull(match[4]) : 1));
}

// Sequences lie end to end, so the last one's place and length give the size.
void TokenFile::find_by_megatron_index(const fs::path& index_path) {
  static const std::map<int, Integer> types{{1, {1, false}}, {2, {1, true}}, {3, {2, true}},
                                            {4, {4, true}},  {5, {8, true}}, {8, {2, false}}};
  const InputFile& index = index_.emplace(key_, index_path);
  const auto refuse_index = [&](std::string_view problem) {
    refuse_key(key_, "{} {}", index_path.string(), problem);
  };
  if (index.read(0, 7) != "MMIDIDX" || load<std::uint64_t>(index, 9) != 1)
    refuse_index("is no Megatron index of version 1");
  const auto type = types.find(load<std::uint8_t>(index, 17));
  if (type == types.end()) refuse_index("does not describe integer tokens");
  type_ = type->second;
  const auto sequences = load<std::int64_t>(index, 18);
  if (sequences < 0 || sequences > index.size() ||
      kMegatronHeaderBytes + 12 * sequences > index.size())
    refuse_index("is cut short");
  if (sequences == 0) refuse_index("lists no sequences");
  const auto last_length = load<std::uint32_t>(index, kMegatronHeaderBytes + 4 * (sequences - 1));
  const auto last_offset = load<std::uint64_t>(index, kMegatronHeaderBytes + 12 * sequences - 8);
  require_tokens(last_offset / type_.bytes + last_length);
}

void TokenFile::read(std::int64_t first, std::span<std::int64_t> tokens) const {
  const std::string bytes =
      file_.read(start_ + first * type_.bytes, std::ssize(tokens) * type_.bytes);
  if (type_.bytes == 1) widen<std::uint8_t>(bytes, type_.is_signed, tokens);
  if (type_.bytes == 2) widen<std::uint16_t>(bytes, type_.is_signed, tokens);
  if (type_.bytes == 4) widen<std::uint32_t>(bytes, type_.is_signed, tokens);
  if (type_.bytes == 8) widen<std::uint64_t>(bytes, type_.is_signed, tokens);
  const auto outside = std::ranges::find_if(
      tokens, [&](std::int64_t token) { return token < 0 || token >= vocab_size_; });
  if (outside == tokens.end()) return;
  refuse(fmt::format("has token {} at position {}, outside model.vocab_size ({}); {}", *outside,
                     first + (outside - tokens.begin()), vocab_size_,
                     type_.bytes == 1 ? "text needs 256" : "was it tokenized for another model?"));
}

void TokenFile::add_to_digest(Hasher& digest) const {
  file_.add_to_digest(digest.add(type_.bytes), start_);
}

}  // namespace muond
