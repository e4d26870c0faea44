#include "worker/report/task_scalars.h"

#include <cmath>
#include <sstream>

namespace muond {

std::map<std::string, double> mean_scalars(std::span<const PassResult> own_results,
                                           Communicator& comm) {
  std::map<std::string, std::pair<std::vector<double>, std::vector<double>>> terms;
  for (const PassResult& pass : own_results) {
    for (const auto& [name, logged] : pass.scalars) {
      const auto [mean, count] = logged;
      terms[name].first.push_back(count > 0 ? mean * count : 0);
      terms[name].second.push_back(count);
    }
  }
  // A name has no spaces, and another rank may have logged one that this rank has not.
  std::string names;
  for (const auto& [name, own_terms] : terms) names += name + " ";
  for (const std::string& theirs : all_gather(comm, names)) {
    std::istringstream words(theirs);
    for (std::string name; words >> name;) terms.try_emplace(name);
  }
  std::map<std::string, double> means;
  for (const auto& [name, own_terms] : terms) {
    const double total = exact_total(comm, own_terms.first);
    const double mean = total / exact_total(comm, own_terms.second);
    if (std::isfinite(mean)) means[name] = mean;
  }
  return means;
}

}  // namespace muond
