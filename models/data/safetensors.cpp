#include "models/data/safetensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <c10/util/safe_numerics.h>

#include <bit>
#include <cstring>

#include "core/base/fail.h"
#include "models/data/json_input.h"

namespace muond {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

constexpr std::int64_t kLengthBytes = sizeof(std::uint64_t);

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
                                   const InputFile& file, std::int64_t start) {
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
  if (std::cmp_greater(end, file.size() - start))
    fail(ErrorKind::kInvalid, "it is cut short: {} ends past its last byte", name);
  if (begin > end || end - begin != size)
    fail(ErrorKind::kInvalid, "the size of {} does not fit its shape", name);
  return {type->second, std::move(shape), file, start + static_cast<std::int64_t>(begin),
          static_cast<std::int64_t>(size)};
}

std::map<std::string, SafetensorsFile::Entry> parse_entries(const InputFile& file) {
  const std::string first = file.read(0, 32);
  if (first.starts_with("version https://git-lfs"))
    fail(ErrorKind::kInvalid, "it is a Git LFS pointer; run `git lfs pull`");
  if (file.size() <= kLengthBytes || first[kLengthBytes] != '{')
    fail(ErrorKind::kInvalid, "it has no header");
  std::int64_t length = 0;
  std::memcpy(&length, first.data(), kLengthBytes);
  if (length < 0 || length > kLargestJsonBytes)
    fail(ErrorKind::kInvalid, "its header is over {} bytes", kLargestJsonBytes);
  if (kLengthBytes + length > file.size())
    fail(ErrorKind::kInvalid, "it is cut short within its header");

  const nlohmann::json header = parse_json_input(file.read(kLengthBytes, length));
  std::map<std::string, SafetensorsFile::Entry> entries;
  for (const auto& [name, json] : header.items()) {
    if (name != "__metadata__")
      entries.emplace(name, parse_entry(name, json, file, kLengthBytes + length));
  }
  return entries;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::string& key, const fs::path& path) : file_(key, path) {
  try {
    entries_ = parse_entries(file_);
  } catch (const std::exception& error) {
    const auto* known = dynamic_cast<const Error*>(&error);
    if (known != nullptr && known->kind() != ErrorKind::kInvalid) throw;
    throw Error(ErrorKind::kInvalid,
                fmt::format("{}{} is not a usable safetensors file: {}",
                            key.empty() ? "" : key + ": ", path.string(), error.what()),
                key);
  }
}

at::Tensor SafetensorsFile::read(const Entry& entry, std::int64_t first, std::int64_t count) {
  const at::Tensor values = at::empty({count}, entry.type);
  TORCH_CHECK(first >= 0 && (first + count) * values.element_size() <= entry.size,
              "a read past the end of a stored tensor");
  entry.file.read(entry.offset + first * values.element_size(),
                  std::span(static_cast<char*>(values.data_ptr()), values.nbytes()));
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
  for (const auto& [name, shape, type] : tensors) {
    const std::int64_t end =
        offset + c10::multiply_integers(shape) * static_cast<std::int64_t>(at::elementSize(type));
    header[name] = {
        {"dtype", safetensors_type_name(type)}, {"shape", shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace muond
