#pragma once

#include <functional>
#include <string>

namespace muond {

// How long `patiently` tries in this process; at first, not at all. `tell` gets each failure's
// message, and an empty one when the trouble has passed. Call it before any other thread needs it.
void set_patience(double seconds, std::function<void(const std::string&)> tell);

// Runs `work`, and runs it again, backing off, while it fails as kUnreachable.
void patiently(const std::function<void()>& work);

}  // namespace muond
