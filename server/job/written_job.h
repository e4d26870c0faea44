#pragma once

#include <optional>

#include "muond/v1/coordinator.pb.h"
#include "muond/v1/stored_run.pb.h"
#include "server/schema/origins.h"

namespace muond {

// A job as its user gave it: paths are absolute, but nothing else is filled in.
struct WrittenJob {
  v1::Job job;
  Origins origins;
  // The interpreter of whoever sent the request, or empty.
  std::string python;

  // `swept` are a sweep's further overrides. Throws kInvalid.
  [[nodiscard]] static WrittenJob read(const v1::JobSource& source,
                                       const std::vector<std::string>& swept = {});
  // An error in them starts with `place`.
  void apply(const v1::Overrides& overrides, const std::string& place = "--set");
  // Gives `python` to a model that runs in Python and names no interpreter.
  void default_python();
};

// Gives the model another folder. Its own tokenizer goes with it.
void move_model(v1::Job& job, const std::string& from, const std::string& to);

// Whether the overrides set `key`, a key within it, or a block around it.
[[nodiscard]] bool sets_key(const v1::Overrides& overrides, const std::string& key);

// Whether they set a key that decides how text becomes tokens.
[[nodiscard]] bool asks_for_other_tokens(const v1::Overrides& overrides);
// Whether they are expected to change what is read under `key`.
[[nodiscard]] bool asks_for_other(const v1::Overrides& overrides, const std::string& key);

// The change to the files of keys that start with `block`, but for keys that the overrides set.
[[nodiscard]] std::optional<std::string> unasked_change(const v1::Inputs& before,
                                                        const v1::Inputs& now,
                                                        const std::string& block,
                                                        const v1::Overrides& overrides);

}  // namespace muond
