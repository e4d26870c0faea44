#pragma once

#include <string>
#include <vector>

namespace muond {

// Empty if there is none. Links stay as they are, since a virtual environment's interpreter is one.
[[nodiscard]] std::string python_on_path();

// The words that run one of the package's modules as a program, without the working folder on its
// path. If the interpreter lacks the module, it prints a failure of the job's `key`, which names
// it.
[[nodiscard]] std::vector<std::string> python_command(const std::string& python,
                                                      const std::string& key,
                                                      const std::string& module);

}  // namespace muond
