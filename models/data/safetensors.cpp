#include "models/data/safetensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <c10/util/safe_numerics.h>

#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/base/fail.h"

namespace muond {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

// The reference implementation's limit.
constexpr std::uint64_t kLargestHeader = 100'000'000;
constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);

constexpr std::array<std::pair<std::string_view, at::ScalarType>, 10> kTypes{
    {{"F32", at::kFloat},
     {"BF16", at::kBFloat16},
     {"F16", at::kHalf},
     {"F64", at::kDouble},
     {"I64", at::kLong},
     {"I32", at::kInt},
     {"I16", at::kShort},
     {"I8", at::kChar},
     {"U8", at::kByte},
     {"BOOL", at::kBool}}};

SafetensorsFile::Entry parse_entry(const std::string& name, const nlohmann::json& json,
                                   std::string_view data) {
  const std::string type_name = json.at("dtype");
  const auto* type =
      std::ranges::find_if(kTypes, [&](const auto& known) { return known.first == type_name; });
  if (type == kTypes.end())
    fail(ErrorKind::kInvalid, "{} has type {}, which muond does not read", name, type_name);
  std::vector<std::int64_t> shape = json.at("shape");
  std::uint64_t size = at::elementSize(type->second);
  for (const std::int64_t extent : shape) {
    if (extent < 0 || c10::mul_overflows(size, static_cast<std::uint64_t>(extent), &size)) {
      fail(ErrorKind::kInvalid, "{} has an impossible shape", name);
    }
  }
  const auto [begin, end] = json.at("data_offsets").get<std::array<std::uint64_t, 2>>();
  if (end > data.size())
    fail(ErrorKind::kInvalid, "it is cut short: {} ends past its last byte", name);
  if (begin > end || end - begin != size)
    fail(ErrorKind::kInvalid, "the size of {} does not fit its shape", name);
  return {type->second, std::move(shape), data.substr(begin, size)};
}

std::map<std::string, SafetensorsFile::Entry> parse_entries(std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs"))
    fail(ErrorKind::kInvalid, "it is a Git LFS pointer; run `git lfs pull`");
  if (bytes.size() <= kLengthBytes || bytes[kLengthBytes] != '{')
    fail(ErrorKind::kInvalid, "it has no header");
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  bytes.remove_prefix(kLengthBytes);
  if (length > kLargestHeader)
    fail(ErrorKind::kInvalid, "its header is over {} bytes", kLargestHeader);
  if (length > bytes.size()) fail(ErrorKind::kInvalid, "it is cut short within its header");

  const nlohmann::json header = nlohmann::json::parse(bytes.substr(0, length));
  std::map<std::string, SafetensorsFile::Entry> entries;
  for (const auto& [name, json] : header.items()) {
    if (name != "__metadata__")
      entries.emplace(name, parse_entry(name, json, bytes.substr(length)));
  }
  return entries;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const fs::path& path) : file_(path) {
  try {
    entries_ = parse_entries(file_.bytes());
  } catch (const std::exception& error) {
    fail(ErrorKind::kInvalid, "{} is not a usable safetensors file: {}", path.string(),
         error.what());
  }
}

at::Tensor SafetensorsFile::read(const Entry& entry, std::int64_t first, std::int64_t count) {
  const at::Tensor values = at::empty({count}, entry.type);
  const std::string_view bytes = entry.bytes.substr(first * values.element_size(), values.nbytes());
  TORCH_CHECK(bytes.size() == values.nbytes(), "a read past the end of a stored tensor");
  bytes.copy(static_cast<char*>(values.data_ptr()), bytes.size());
  MappedFile::release(bytes);
  return values.to(at::kFloat);
}

std::string_view safetensors_type_name(at::ScalarType type) {
  return std::ranges::find_if(kTypes, [&](const auto& known) { return known.second == type; })
      ->first;
}

std::string safetensors_header(const std::vector<NamedShape>& tensors) {
  // transformers asks for the format.
  nlohmann::json header{{"__metadata__", {{"format", "pt"}}}};
  std::int64_t offset = 0;
  for (const auto& [name, shape] : tensors) {
    const std::int64_t end = offset + c10::multiply_integers(shape) * std::int64_t{sizeof(float)};
    header[name] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace muond
