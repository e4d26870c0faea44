#include "models/buffers.h"

#include <ATen/ops/empty.h>

#include <cstring>

#include "core/kernels/staging.h"

namespace muond {
namespace {

// Goes before the bytes of a changed buffer.
struct Change {
  std::int64_t micro_batch;
  std::int64_t buffer;
};

std::span<char> memory_of(const at::Tensor& tensor) {
  return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace

Buffers::Buffers(const std::vector<std::pair<std::string, at::Tensor>>& initial,
                 at::Device device) {
  for (const auto& [name, values] : initial) {
    layout_.push_back({name, values.sizes().vec(), values.scalar_type()});
    values_.push_back(values.to(device).clone(at::MemoryFormat::Contiguous));
  }
}

void Buffers::end_step(std::span<const PassResult> own_results, std::int64_t first_micro_batch,
                       int micro_batches, Communicator& comm) {
  if (values_.empty()) return;
  std::string message;
  for (const PassResult& pass : own_results) {
    for (const auto& [buffer, left] : pass.buffers) {
      const Change change{pass.index - first_micro_batch, buffer};
      message.append(reinterpret_cast<const char*>(&change), sizeof change);
      message += bytes_of(left.contiguous());
    }
  }
  // By buffer, and then by micro-batch.
  std::map<std::int64_t, std::vector<at::Tensor>> changed;
  for (const std::string& bytes : all_gather(comm, message)) {
    for (std::size_t at = 0; at < bytes.size();) {
      Change change{};
      std::memcpy(&change, bytes.data() + at, sizeof change);
      const at::Tensor left =
          at::empty(layout_.at(change.buffer).shape, layout_[change.buffer].type);
      at += sizeof change + bytes.copy(memory_of(left).data(), left.nbytes(), at + sizeof change);
      std::vector<at::Tensor>& terms = changed[change.buffer];
      terms.resize(micro_batches);
      terms.at(change.micro_batch) = left;
    }
  }
  for (auto& [buffer, terms] : changed) {
    for (at::Tensor& term : terms) {
      if (!term.defined()) term = values_[buffer].cpu();
    }
    at::Tensor result = terms.front();
    if (result.is_floating_point()) {
      result = result.to(at::kDouble);
      for (const at::Tensor& term : std::span(terms).subspan(1)) result = result.add(term);
      result = result.div(micro_batches);
    }
    values_[buffer].copy_(send_to(values_[buffer].device(), result));
  }
}

std::string Buffers::save() const {
  if (values_.empty()) return {};
  std::string bytes = safetensors_header(layout_);
  for (const at::Tensor& values : values_) bytes += bytes_of(values.cpu());
  return bytes;
}

void Buffers::load(const SafetensorsFile& file) {
  for (std::size_t index = 0; const auto& [name, shape, type] : layout_) {
    const at::Tensor& values = values_[index++];
    const auto found = file.entries().find(name);
    if (found == file.entries().end() || found->second.shape != shape || found->second.type != type)
      continue;
    const at::Tensor stored = at::empty(shape, type);
    file.file().read(found->second.offset, memory_of(stored));
    values.copy_(stored);
  }
}

}  // namespace muond
