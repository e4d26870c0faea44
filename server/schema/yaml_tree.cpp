#include "server/schema/yaml_tree.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <map>
#include <optional>
#include <regex>
#include <sstream>

#include "common/formats/text_file.h"
#include "core/base/fail.h"

namespace muond {
namespace {

using Kind = YamlValue::Kind;

constexpr std::size_t kDeepest = 32;
constexpr std::size_t kMostTreeBytes = 16 * kMostSettingsBytes;

class TreeBuilder final : public YAML::EventHandler {
 public:
  explicit TreeBuilder(const std::string& source) : source_(source) {}

  [[nodiscard]] YamlValue take() { return std::exchange(root_, {}); }
  // The line of the last value that was read.
  [[nodiscard]] int last_line() const { return last_line_; }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add({Kind::kNull, mark.line + 1}, anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    add({Kind::kScalar, mark.line + 1, {}, text, {}, tag == "!"}, anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) refuse(mark.line + 1, "an alias stands inside its own anchor");
    charge(found->second, open_.size(), mark.line + 1);
    add(found->second, YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(Kind::kList, mark, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(Kind::kMap, mark, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    YamlValue value;
    YAML::anchor_t anchor;
    std::optional<YamlValue> key;
    std::map<std::string, int> key_lines;
    std::vector<YamlValue> merged;
  };

  [[noreturn]] void refuse(int line, std::string_view problem) const {
    fail(ErrorKind::kInvalid, "{}:{}: {}", source_, line, problem);
  }

  void check_depth(std::size_t depth, int line) const {
    if (depth > kDeepest) refuse(line, fmt::format("nested more than {} deep", kDeepest));
  }

  // Counts a copy before it is made.
  void charge(const YamlValue& value, std::size_t depth, int line) {
    check_depth(depth, line);
    copied_bytes_ += sizeof value + value.key.size() + value.text.size();
    if (copied_bytes_ > kMostTreeBytes) refuse(line, "anchors and aliases expand too far");
    for (const YamlValue& item : value.items) charge(item, depth + 1, line);
  }

  void open(Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    open_.push_back({{kind, mark.line + 1}, anchor});
    check_depth(open_.size(), mark.line + 1);
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    for (YamlValue& map : done.merged) {
      if (map.kind != Kind::kMap)
        refuse(map.line, "`<<` merges a block of keys, or a list of them");
      for (YamlValue& entry : map.items) {
        if (done.key_lines.emplace(entry.key, entry.line).second) {
          done.value.items.push_back(std::move(entry));
        }
      }
    }
    add(std::move(done.value), done.anchor);
  }

  void add(YamlValue value, YAML::anchor_t anchor) {
    last_line_ = std::max(last_line_, value.line);
    if (anchor != YAML::NullAnchor) {
      charge(value, open_.size(), value.line);
      anchors_[anchor] = value;
    }
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (Open& parent = open_.back(); parent.value.kind == Kind::kList) {
      parent.value.items.push_back(std::move(value));
    } else if (parent.key) {
      value.key = parent.key->text;
      value.line = parent.key->line;
      parent.key.reset();
      add_entry(parent, std::move(value));
    } else {
      if (value.kind != Kind::kScalar) refuse(value.line, "a key must be plain text");
      parent.key = std::move(value);
    }
  }

  void add_entry(Open& map, YamlValue entry) const {
    const auto [first, is_new] = map.key_lines.emplace(entry.key, entry.line);
    // DeePMD-kit's inputs repeat `_comment`.
    if (!is_new && !entry.key.starts_with('_')) {
      refuse(entry.line, fmt::format("{}{} is given twice, on lines {} and {}; keep one", path(),
                                     entry.key, first->second, entry.line));
    }
    if (entry.key != "<<") {
      map.value.items.push_back(std::move(entry));
    } else if (entry.kind == Kind::kList) {
      map.merged = std::move(entry.items);
    } else {
      map.merged.push_back(std::move(entry));
    }
  }

  [[nodiscard]] std::string path() const {
    std::string text;
    for (const Open& level : open_) text += level.key ? level.key->text + "." : "";
    return text;
  }

  const std::string& source_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, YamlValue> anchors_;
  std::size_t copied_bytes_ = 0;
  int last_line_ = 1;
  YamlValue root_;
};

bool is_json(const std::string& text) {
  return absl::StartsWith(absl::StripLeadingAsciiWhitespace(text), "{");
}

// The parser's own words name its state, not the slip that led there.
std::string explain(const YAML::Exception& error, const std::string& text) {
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  const std::string& line = lines[std::clamp<int>(error.mark.line, 0, std::ssize(lines) - 1)];
  if (line.find('\t') < line.find_first_not_of(" \t")) {
    return "this line is indented with a tab; YAML takes only spaces";
  }
  if (error.msg.starts_with(YAML::ErrorMsg::UNKNOWN_ANCHOR)) {
    return "`*` starts an alias, and this one has no anchor; put a glob in quotes";
  }
  const bool stray_comma = std::string(absl::StripAsciiWhitespace(line)).ends_with("},");
  return fmt::format("not valid {} ({}); {}", is_json(text) ? "JSON" : "YAML", error.msg,
                     stray_comma ? "remove the comma after the block"
                                 : "check the indentation, colons, quotes and brackets up to here");
}

// JSON escapes a character past U+FFFF as two halves, and YAML only whole.
std::string join_surrogates(const std::string& text) {
  if (!is_json(text)) return text;
  std::string joined;
  std::size_t rest = 0;
  static const std::regex pair(R"(\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2}))",
                               std::regex::icase);
  for (auto match = std::sregex_iterator(text.begin(), text.end(), pair);
       match != std::sregex_iterator(); ++match) {
    const auto bits = [&](int half) { return std::stoi(match->str(half), nullptr, 16) & 0x3ff; };
    joined +=
        fmt::format("{}\\U{:08x}", match->prefix().str(), 0x10000 + (bits(1) << 10) + bits(2));
    rest = match->position() + match->length();
  }
  return joined + text.substr(rest);
}

// A line that starts a block scalar. Its first group is the indentation, with any list's dashes.
const std::regex& block_header() {
  static const std::regex header(
      R"(^( {0,99}(?:- {1,9}){0,9}?)(?:- +|[^ #-][^#]{0,200}: +)[|>][-+0-9]{0,2} *(?:#|$))");
  return header;
}

// Undoes what copying a text from a page or a chat does to it, or else names it. The lines of a
// block scalar are the user's text, and stay as they are.
std::string as_typed(const std::string& saved, const std::string& source) {
  constexpr std::size_t kLongestHeader = 400;
  std::vector<std::string> lines =
      absl::StrSplit(absl::StrReplaceAll(saved, {{"\r\n", "\n"}, {"\r", "\n"}}), '\n');
  // While in a block scalar: its lines are indented by more than this.
  std::optional<std::size_t> block_indent;
  for (int number = 0; std::string& line : lines) {
    ++number;
    if (block_indent && line.find_first_not_of(' ') > *block_indent) continue;
    block_indent.reset();
    const std::string start = line.substr(0, kLongestHeader);
    if (std::smatch header; start.find_first_of("|>") != std::string::npos &&
                            std::regex_search(start, header, block_header()))
      block_indent = header.length(1);
    const std::string bare(absl::StripLeadingAsciiWhitespace(absl::StripPrefix(line, "\ufeff")));
    if (bare.starts_with("```") || bare.starts_with("~~~")) line.clear();
    // Within quotes, in a comment, or between the words of a value, such a space is text.
    const std::string plain = line.substr(0, line.find_first_of("#\"'"));
    const std::string marked = absl::StrReplaceAll(plain, {{"\u00a0", "\n"}, {"\u202f", "\n"}});
    const bool ends_line = plain.size() == line.size() && marked.ends_with('\n');
    for (std::size_t at = marked.find('\n'); at != std::string::npos;
         at = marked.find('\n', at + 1)) {
      const std::size_t before = marked.find_last_not_of(" \n", at);
      const bool is_syntax = before == std::string::npos || ends_line ||
                             std::string_view(":,-[{").find(marked[before]) != std::string::npos ||
                             marked[at + 1] == ':';
      if (!is_syntax) continue;
      fail(ErrorKind::kInvalid,
           "{}:{}: this line has a no-break space, as text from a web page may; type a plain space "
           "in its place",
           source, number);
    }
  }
  return absl::StrJoin(lines, "\n");
}

}  // namespace

YamlValue parse_yaml(const std::string& saved, const std::string& source) {
  check_settings_text(saved, source);
  const std::string text = as_typed(saved, source);
  // The parser lets a quote run to the end of the text, but not past the end of a document.
  std::istringstream stream(join_surrogates(text) + (text.ends_with('\n') ? "...\n" : "\n...\n"));
  TreeBuilder builder(source);
  YamlValue document;
  try {
    YAML::Parser parser(stream);
    // Bounded, since the parser reports a stray comma as an endless run of empty documents.
    for (int count = 0; count < 4 && parser.HandleNextDocument(builder); ++count) {
      YamlValue next = builder.take();
      if (next.kind == Kind::kNull) continue;
      if (document.kind != Kind::kNull) {
        fail(
            ErrorKind::kInvalid,
            "{}:{}: a second YAML document starts here; remove the `---`, or check the indentation",
            source, next.line);
      }
      document = std::move(next);
    }
  } catch (const YAML::Exception& error) {
    if (error.msg == YAML::ErrorMsg::DOC_IN_SCALAR) {
      fail(ErrorKind::kInvalid, "{}:{}: a quote on this line or a later one is never closed",
           source, builder.last_line());
    }
    const int last =
        static_cast<int>(std::ranges::count(text, '\n')) + (text.ends_with('\n') ? 0 : 1);
    fail(ErrorKind::kInvalid, "{}:{}: {}", source, std::min(last, error.mark.line + 1),
         explain(error, text));
  }
  return document;
}

}  // namespace muond
