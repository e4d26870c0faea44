#pragma once

#include <fstream>

#include "core/base/fail.h"
#include "core/base/file.h"
#include "muond/v1/helper.pb.h"

namespace muond {

// The folder through which the daemon and a helper talk. helper.proto describes it.
class HelperFolder {
 public:
  explicit HelperFolder(fs::path root) : root_(std::move(root)) {}

  void write(const v1::HelperRequest& request) const { write("request.pb", request); }
  void write(const v1::HelperReply& reply) const { write("reply.pb", reply); }
  [[nodiscard]] v1::HelperRequest request() const { return read<v1::HelperRequest>("request.pb"); }
  [[nodiscard]] v1::HelperReply reply() const { return read<v1::HelperReply>("reply.pb"); }

  // Neither of these fails, since the work matters more than the word of it.
  void tell(const std::string& line) const {
    std::ofstream(root_ / "next") << line << '\n';
    std::error_code ignored;
    fs::rename(root_ / "next", root_ / "progress", ignored);
  }
  [[nodiscard]] std::string progress() const {
    std::string line;
    std::getline(std::ifstream(root_ / "progress"), line);
    return line;
  }

 private:
  void write(const char* name, const google::protobuf::Message& message) const {
    replace_file(root_ / name, message.SerializeAsString());
  }

  template <typename Message>
  [[nodiscard]] Message read(const char* name) const {
    Message message;
    if (!message.ParseFromString(read_file(root_ / name)))
      fail(ErrorKind::kDamaged, "a helper's {} cannot be read; is it of another version?", name);
    return message;
  }

  fs::path root_;
};

}  // namespace muond
