#pragma once

#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace muond {

// What may stand for the last of `words`, which follow `muonctl` and end with the one being typed.
// The shells' scripts ask for this, and complete file names where it is empty.
[[nodiscard]] std::vector<std::string> complete(const CLI::App& app,
                                                const std::vector<std::string>& words);

}  // namespace muond
