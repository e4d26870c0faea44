#include "python/native/keys.h"

#include <cmath>

#include "core/base/require.h"
#include "core/optim/checks.h"
#include "muond/presets.h"

namespace muond {
namespace {

using c10::IValue;

void convert(const std::string& key, const IValue& from, double& to) {
  require(from.isDouble() || from.isInt(), key, " must be a number, not ", from);
  to = from.isInt() ? static_cast<double>(from.toInt()) : from.toDouble();
  require(std::isfinite(to), key, " must be finite, not ", to);
}

void convert(const std::string& key, const IValue& from, std::int64_t& to) {
  require(from.isInt(), key, " must be a whole number, not ", from);
  to = from.toInt();
}

void convert(const std::string& key, const IValue& from, bool& to) {
  require(from.isBool(), key, " must be True or False, not ", from);
  to = from.toBool();
}

void convert(const std::string& key, const IValue& from, std::string& to) {
  require(from.isString(), key, " must be a string, not ", from);
  to = from.toStringRef();
}

template <typename Enum>
  requires std::is_enum_v<Enum>
void convert(const std::string& key, const IValue& from, Enum& to) {
  require(from.isString() && std::ranges::count(kWords<Enum>, from.toStringRef()) > 0, key,
          " must be one of ", c10::Join(", ", kWords<Enum>), "; not ", from);
  to = parse_word<Enum>(from.toStringRef());
}

template <typename Value>
void convert(const std::string& key, const IValue& from, std::optional<Value>& to) {
  convert(key, from, to.emplace());
}

template <typename Value>
void convert(const std::string& key, const IValue& from, std::vector<Value>& to) {
  require(from.isTuple(), key, " must be a list, not ", from);
  to.clear();
  for (const IValue& item : from.toTupleRef().elements()) convert(key, item, to.emplace_back());
}

// A mapping, which remembers the keys that it was asked for.
class Block {
 public:
  Block(std::string name, const IValue& pairs) : name_(std::move(name)) {
    for (const IValue& pair : pairs.toTupleRef().elements()) {
      const auto& parts = pair.toTupleRef().elements();
      if (!parts[1].isNone()) values_[parts[0].toStringRef()] = parts[1];
    }
  }

  [[nodiscard]] const IValue* find(const std::string& key) {
    known_.push_back(key);
    const auto found = values_.find(key);
    return found == values_.end() ? nullptr : &found->second;
  }

  // Returns whether the key is given.
  template <typename Value>
  bool read(const std::string& key, Value& to) {
    const IValue* value = find(key);
    if (value != nullptr) convert(name_ + "." + key, *value, to);
    return value != nullptr;
  }

  void refuse(const std::string& key, const char* reason) const {
    require(!values_.contains(key), name_, ".", key, reason);
  }

  void refuse_the_rest() const {
    for (const auto& [key, value] : values_) {
      require(std::ranges::count(known_, key) > 0, name_, ".", key, " is not a key; they are ",
              c10::Join(", ", known_));
    }
  }

 private:
  std::string name_;
  std::map<std::string, IValue> values_;
  std::vector<std::string> known_;
};

constexpr const char* kNoSchedule =
    " is for jobs; here, put a scheduler of torch.optim.lr_scheduler on the optimizer";
constexpr const char* kCoefficients =
    "muon.ns_coefficients takes jordan, you, polar_express, two_stage, three numbers [a, b, c], or "
    "a list of such triples";

NsTriple triple_of(const IValue& given) {
  std::vector<double> numbers;
  require(given.isTuple() && given.toTupleRef().size() == 3, kCoefficients);
  convert("muon.ns_coefficients", given, numbers);
  return {numbers[0], numbers[1], numbers[2]};
}

void read_coefficients(Block& block, MuonSettings& muon) {
  constexpr std::int64_t kMostSteps = 99;
  std::int64_t steps = muon.ns_steps;
  const bool has_steps = block.read("ns_steps", steps);
  require(steps >= 0 && steps <= kMostSteps, "muon.ns_steps must be at least 0 and at most ",
          kMostSteps, ", not ", steps);
  muon.ns_steps = static_cast<int>(steps);

  if (const IValue* given = block.find("ns_coefficients")) {
    if (given->isString()) {
      require(given->toStringRef() != word_of(NsSchedule::kCustom), kCoefficients);
      convert("muon.ns_coefficients", *given, muon.ns_schedule);
    } else {
      require(given->isTuple() && given->toTupleRef().size() > 0, kCoefficients);
      muon.ns_schedule = NsSchedule::kCustom;
      const auto& items = given->toTupleRef().elements();
      if (items[0].isTuple()) {
        for (const IValue& item : items) muon.ns_triples.push_back(triple_of(item));
      } else {
        muon.ns_triples.assign(steps, triple_of(*given));
      }
    }
    // Or the preset's Gram schedule would replace the user's own on most matrices.
    if (muon.ns_schedule != NsSchedule::kTwoStage) muon.enable_gram = false;
  }
  // A square matrix without `enable_gram` takes the schedule as it is.
  const OptimizerSettings plain{.muon = {.ns_schedule = muon.ns_schedule,
                                         .ns_steps = muon.ns_steps,
                                         .ns_triples = muon.ns_triples}};
  const auto length = std::ssize(choose_ns_method(plain, NsHardware::kCpuFp32, 1, 1).steps);
  require(!has_steps || steps == length, "muon.ns_steps is ", steps,
          ", but these ns_coefficients have ", length,
          " steps; remove it, or use the ns_coefficients \"jordan\"");
}

void read_muon(Block& block, ResolvedKeys& to) {
  MuonSettings& muon = to.optimizer.muon;
  block.read("lr", to.rates.muon);
  block.read("weight_decay", muon.weight_decay);
  block.read("momentum", muon.momentum);
  if (const IValue* pairs = block.find("momentum_warmup")) {
    Block warmup("muon.momentum_warmup", *pairs);
    warmup.read("from", muon.momentum_warmup.emplace().from);
    warmup.read("steps", muon.momentum_warmup->steps);
    warmup.refuse_the_rest();
  }
  block.read("nesterov", muon.nesterov);
  block.read("dampening", muon.dampening);
  if (double divisor = 0; block.read("lr_adjust", divisor) && divisor > 0) {
    to.adam_divisor = divisor;
    muon.scale_rule = ScaleRule::kOriginal;
  }
  block.read("adjust_lr_fn", muon.scale_rule);
  block.read("lr_adjust_coeff", muon.rms_coefficient);
  read_coefficients(block, muon);
  block.read("ns_precision", muon.ns_precision);
  block.read("eps", muon.eps);
  block.read("enable_gram", muon.enable_gram);
  block.read("muon_mode", to.routing.muon_mode);
  block.read("magma", muon.magma);
  block.read("normuon_beta2", muon.normuon_beta2);
  block.read("cautious_weight_decay", to.optimizer.cautious_weight_decay);
  block.refuse("schedule", kNoSchedule);
  block.refuse("qk_clip", " needs the attention logits, which only a job's own models give");
  block.refuse_the_rest();
}

void read_adamw(Block block, ResolvedKeys& to) {
  AdamSettings& adam = to.optimizer.adam;
  block.read("lr", to.rates.adam);
  if (std::vector<double> betas; block.read("betas", betas)) {
    require(betas.size() == 2, "adamw.betas takes 2 numbers, not ", betas.size());
    adam.beta1 = betas[0];
    adam.beta2 = betas[1];
  }
  block.read("eps", adam.eps);
  block.read("weight_decay", adam.weight_decay);
  block.refuse("schedule", kNoSchedule);
  block.refuse_the_rest();
}

RouteRule read_rule(const std::string& name, const IValue& pairs) {
  Block block(name, pairs);
  RouteRule rule;
  const bool has_match = block.read("match", rule.match);
  rule.keeps_route = !block.read("to", rule.to);
  block.read("split", rule.split);
  block.read("heads", rule.heads);
  block.read("view", rule.view);
  block.read("lr_scale", rule.lr_scale);
  block.read("weight_decay", rule.weight_decay);
  block.refuse_the_rest();
  require(
      has_match && (!rule.keeps_route || rule.lr_scale || rule.weight_decay), name,
      " needs both match and to; a rule with lr_scale or weight_decay may leave out the second");
  return rule;
}

}  // namespace

ResolvedKeys resolve_keys(const IValue& keys) {
  const auto& parts = keys.toTupleRef().elements();
  Block muon("muon", parts[0]);
  Dialect dialect = Dialect::kTorch;
  muon.read("preset", dialect);
  const Preset start = preset(dialect);
  ResolvedKeys resolved{start.settings, start.routing, {start.lr_muon, start.lr_adamw}};

  read_muon(muon, resolved);
  if (start.adamw_follows_muon) {
    resolved.rates.adam = resolved.rates.muon;
    resolved.optimizer.adam.weight_decay = resolved.optimizer.muon.weight_decay;
  }
  read_adamw({"adamw", parts[1]}, resolved);
  std::vector<RouteRule>& rules = resolved.routing.rules;
  for (const IValue& rule : parts[2].toTupleRef().elements())
    rules.push_back(read_rule(c10::str("routes[", rules.size(), "]"), rule));
  convert("max_grad_norm", parts[3], resolved.optimizer.max_grad_norm);

  check_rate("muon.lr", resolved.rates.muon);
  check_rate("adamw.lr", resolved.rates.adam);
  check_settings(resolved.optimizer, resolved.routing);
  resolved.rates.adam /= resolved.adam_divisor;
  return resolved;
}

std::string in_words_of_keys(std::string message) {
  constexpr std::pair<std::string_view, std::string_view> kNames[] = {
      {"training.routes[", "routes["},
      {"adam.beta1 must", "adamw.betas[0] must"},
      {"adam.beta2 must", "adamw.betas[1] must"},
      {"adam.eps must", "adamw.eps must"},
      {"adam.weight_decay must", "adamw.weight_decay must"},
      {"muon.rms_coefficient", "muon.lr_adjust_coeff"},
      {"muon.ns_triples", "muon.ns_coefficients"}};
  for (const auto& [field, key] : kNames) {
    for (std::size_t at = message.find(field); at != std::string::npos; at = message.find(field))
      message.replace(at, field.size(), key);
  }
  return message;
}

}  // namespace muond
