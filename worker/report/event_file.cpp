#include "worker/report/event_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <isa-l/crc.h>

#include <bit>
#include <chrono>

#include "common/formats/json.h"
#include "muond/tensorboard/event.pb.h"
#include "muond/v1/run.pb.h"

namespace muond {
namespace {

template <typename Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// CRC-32C, and then TensorBoard's mask.
std::string checksum(std::string bytes) {
  const std::uint32_t crc = crc32_iscsi(reinterpret_cast<unsigned char*>(bytes.data()),
                                        static_cast<int>(bytes.size()), ~0U);
  return bytes_of(std::rotr(~crc, 15) + 0xa282ead8);
}

void write(File& file, tensorboard::Event event) {
  event.set_wall_time(
      std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count());
  const std::string record = event.SerializeAsString();
  const std::string length = bytes_of(std::uint64_t{record.size()});
  file.write(length + checksum(length) + record + checksum(record));
}

// TensorBoard reads a folder's files in the order of their names.
File create(const fs::path& folder, int attempt) {
  make_directories(folder);
  return {folder / fmt::format("events.out.tfevents.{:06}", attempt), O_WRONLY | O_CREAT | O_TRUNC};
}

void add_settings(const google::protobuf::Struct& block, const std::string& prefix,
                  tensorboard::Hyperparameters::Session& session) {
  for (const auto& [key, value] : block.fields()) {
    if (value.has_struct_value()) {
      add_settings(value.struct_value(), prefix + key + ".", session);
    } else if (value.has_list_value()) {
      (*session.mutable_values())[prefix + key].set_string_value(to_json(value));
    } else {
      (*session.mutable_values())[prefix + key] = value;
    }
  }
}

}  // namespace

EventFile::EventFile(const fs::path& folder, int attempt) : file_(create(folder, attempt)) {
  tensorboard::Event event;
  event.set_file_version("brain.Event:2");
  write(file_, event);
}

void EventFile::restart_after(std::int64_t step) {
  tensorboard::Event event;
  event.set_step(step + 1);
  event.mutable_session_log()->set_status(1);
  write(file_, event);
}

void EventFile::add_hyperparameters(const fs::path& job) {
  tensorboard::Event event;
  tensorboard::Scalar& value = *event.mutable_summary()->add_values();
  value.set_tag("_hparams_/session_start_info");
  tensorboard::Metadata::Plugin& plugin = *value.mutable_metadata()->mutable_plugin();
  plugin.set_name("hparams");
  add_settings(read_json_file<google::protobuf::Struct>(job), "",
               *plugin.mutable_content()->mutable_session());
  write(file_, event);
}

void EventFile::add_scalars(std::int64_t step,
                            const std::vector<std::pair<std::string, double>>& scalars) {
  tensorboard::Event event;
  event.set_step(step);
  for (const auto& [tag, value] : scalars) {
    tensorboard::Scalar& scalar = *event.mutable_summary()->add_values();
    scalar.set_tag(tag);
    scalar.set_value(static_cast<float>(value));
  }
  write(file_, event);
}

void EventFile::add_row(const google::protobuf::Message& row, const std::string& suffix) {
  using Field = google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& reflection = *row.GetReflection();
  std::vector<std::pair<std::string, double>> scalars;
  for (int index = 1; index < row.GetDescriptor()->field_count(); ++index) {
    const Field* field = row.GetDescriptor()->field(index);
    if (field->is_map() || field->cpp_type() == Field::CPPTYPE_STRING ||
        (field->has_presence() && !reflection.HasField(row, field)))
      continue;
    scalars.emplace_back(std::string(field->name()) + suffix,
                         field->cpp_type() == Field::CPPTYPE_DOUBLE
                             ? reflection.GetDouble(row, field)
                             : static_cast<double>(reflection.GetInt64(row, field)));
  }
  if (row.GetDescriptor() == v1::StepMetrics::descriptor()) {
    for (const auto& [name, value] : static_cast<const v1::StepMetrics&>(row).scalars())
      scalars.emplace_back(name, value);
  }
  add_scalars(reflection.GetInt64(row, row.GetDescriptor()->field(0)), scalars);
}

}  // namespace muond
