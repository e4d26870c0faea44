#include <gmock/gmock.h>

#include "common/formats/json.h"
#include "server/job/resolve_job.h"
#include "server/schema/yaml_tree.h"
#include "tests/support/temporary_folder.h"

namespace muond {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// What follows it goes on under `training`, from line 7.
constexpr const char* kStart = R"(model: {type: llama, hidden_size: 32, intermediate_size: 64,
        num_hidden_layers: 1, num_attention_heads: 4}
data: {train: text.txt, sequence_length: 8}
training:
  steps: 100
  batch_size: 12
)";

v1::Job resolve_text(const std::string& text, const std::vector<std::string>& overrides = {}) {
  v1::JobSource source;
  source.set_yaml(text);
  source.set_path("/jobs/job.yaml");
  source.mutable_overrides()->set_directory("/here");
  for (const std::string& assignment : overrides) source.mutable_overrides()->add_set(assignment);
  return resolve_job(WrittenJob::read(source), /*has_gpus=*/false).job;
}

v1::Job resolve(const std::string& rest, const std::vector<std::string>& overrides = {}) {
  return resolve_text(kStart + rest, overrides);
}

std::string with_muon(const std::string& keys) {
  return "  optimizer: muon\n  muon: {" + keys + "}\n";
}

TEST(Job, TheSchemaDecidesWhatAScalarMeans) {
  EXPECT_EQ(resolve(with_muon("lr: 1e-4")).training().muon().lr(), 0.0001);
  EXPECT_EQ(resolve(with_muon("lr: '+.5'")).training().muon().lr(), 0.5);
  EXPECT_EQ(resolve("name: no").name(), "no");
  EXPECT_EQ(resolve("name: 007").name(), "007");
  EXPECT_EQ(parse_yaml(R"({"a": "\ud83e\udd99 \u00e9"})", "j").items.at(0).text, "🦙 é");
  for (const std::string word : {"on", "yes", "True", "'TRUE'"}) {
    EXPECT_TRUE(resolve(with_muon("preset: Dion, nesterov: " + word)).training().muon().nesterov());
  }
  for (const std::string number : {"10_000", "1e4", "010000", "\"10000\"", "10000.0"}) {
    EXPECT_EQ(resolve("  seed: " + number).training().seed(), 10000) << number;
  }
  EXPECT_EQ(resolve("  seed: 9007199254740993").training().seed(), 9007199254740993);
}

TEST(Job, AFileAsPeopleSaveItGivesTheCleanFilesJob) {
  const std::string clean = kStart + with_muon("schedule: {type: cosine, warmup_steps: 5}") +
                            "  adamw: {schedule: {type: cosine, warmup_steps: 7}}\n";
  const std::string expected = to_json(resolve_text(clean));
  std::string with_crlf;
  for (const char c : clean) with_crlf += c == '\n' ? "\r\n" : std::string(1, c);
  for (const std::string& text :
       {"\xEF\xBB\xBF" + clean, with_crlf, "---\n" + clean + "---\n", clean + "checkpoint:\n",
        clean + "...\n", "x-spare: &spare {a: 1}\n" + clean, expected,
        kStart + with_muon("schedule: &s {type: Cosine, warmup_steps: 5}") +
            "  adamw: {schedule: {warmup_steps: 7, <<: *s}}\n"}) {
    EXPECT_EQ(to_json(resolve_text(text)), expected) << text;
  }
}

TEST(Job, ARefusalGivesThePlaceTheKeyAndTheFix) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"  sed: 1", ":7: training.sed: unknown key; did you mean seed?"},
      {"  grad_clip: 1", ":7: training.grad_clip: unknown key; here it is called max_grad_norm"},
      {"  lr: 1",
       "did you mean training.muon.lr or training.adamw.lr or training.routes.lr_scale?"},
      {"  steps: 5", ":7: training.steps is given twice, on lines 5 and 7"},
      {"  seed: 1.5", ":7: training.seed: takes a whole number, not \"1.5\""},
      {"  seed: 1,000", "takes a whole number"},
      {"  seed:", ":7: training.seed: has no value"},
      {"\tseed: 1", ":7: this line is indented with a tab"},
      {"  optimizer: moun", "takes adamw or muon, not \"moun\""},
      {"  micro_batch_size: 5", ":7: training.micro_batch_size: 5 does not divide batch_size (12)"},
      {"  micro_batch_size: 1e12", "is too large"},
      {"  lanes: 3", "more than the 2 micro-batches"},
      {"  muon: {lr: 0.02}", ":7: training.muon: is given, but training.optimizer is not"},
      {"  adamw: {betas: [0.9]}", "takes a list of 2 values, not 1"},
      {"  adamw: {betas: [0.9, 1]}",
       "training.adamw.betas[1]: must be at least 0 and below 1, not 1"},
      {"  adamw: {schedule: cosine}", "takes a block"},
      {"  adamw: {schedule: {smooth: true}}", "goes with `type: exp`, not with constant"},
      {"  routes: [{match: a, to: muon}]", "needs `training.optimizer: muon`"},
      {"  routes: [{to: adam}]", ":7: training.routes[0].match: is missing"},
      {with_muon("nesterov: maybe"), ":8: training.muon.nesterov: takes true or false"},
      {with_muon("lr: .nan"), "takes a finite number"},
      {with_muon("lr: inf"), "takes a finite number"},
      {with_muon("ns_coefficients: [1, 2]"), "three numbers"},
      {with_muon("ns_coefficients: you, ns_steps: 6"), "these ns_coefficients have 5 steps"},
      {"resources: {min_ranks: 2}", "2 is above resources.ranks (1)"},
      {"name: \"a\nresources: {ranks: 2}\n",
       ":7: a quote on this line or a later one is never closed"},
      {"name: 'a\npriority: 2", ":7: a quote on this line"},
      {"name: *.txt", "put a glob in quotes"},
      {"  adamw:\n    betas: (0.9, 0.95)", "2 values in square brackets"},
      {with_muon("adjust_lr_fn: None"), "Python's None"},
      {"---\nname: b", ":8: a second YAML document"},
      {"name: caf\xE9", ":7: this is not UTF-8 text"},
      {"labels: &a {b: *a}", "an alias stands inside its own anchor"},
      {"name: " + std::string(100, '[') + std::string(100, ']'), "nested more than 32 deep"},
      {"name: " + std::string(2 << 20, 'x'), "larger than the limit"},
  };
  for (const auto& test : cases) {
    const std::string message = error_of([&] { resolve(test.first); });
    EXPECT_THAT(message,
                testing::AllOf(testing::StartsWith("/jobs/job.yaml"), HasSubstr(test.second)));
  }
}

TEST(Job, LabelsAreRefusedAtTheFirstPastTheLimit) {
  std::string labels = "labels:\n";
  for (int index = 0; index < 64; ++index) labels += fmt::format("  k{}: v\n", index);
  EXPECT_EQ(resolve(labels, {"labels.k0=w"}).labels_size(), 64);
  EXPECT_THAT(error_of([&] { resolve(labels + "  more: v\n  bad: [1]"); }),
              HasSubstr("takes at most 64"));
}

TEST(Job, AliasesCannotExpandWithoutBound) {
  std::string bomb = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n";
  for (int level = 1; level < 20; ++level) {
    bomb +=
        fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}, *a{1}, *a{1}, *a{1}]\n", level, level - 1);
  }
  EXPECT_THAT(error_of([&] { resolve_text(bomb); }), HasSubstr("expand too far"));
  EXPECT_THAT(error_of([&] { resolve_text(","); }), HasSubstr("is empty"));
}

TEST(Job, OverridesMergeBlocksReplaceListsAndStartPathsAtTheirOwnFolder) {
  EXPECT_THAT(resolve("").data().train(), ElementsAre("/jobs/text.txt"));
  const v1::Job job =
      resolve("  seed: 4\nlabels: {a: 1, b: 2}\nresources: {ranks: 3}",
              {"data.train=*.txt", "training.seed=null", "labels.a=x: y", "labels.c.d=z",
               "labels.b=null", "resources={layout: rows}", "training.adamw.betas=[0.8, 0.9]"});
  EXPECT_THAT(job.data().train(), ElementsAre("/here/*.txt"));
  EXPECT_EQ(job.training().seed(), 0);
  EXPECT_EQ((std::map<std::string, std::string>(job.labels().begin(), job.labels().end())),
            (std::map<std::string, std::string>{{"a", "x: y"}, {"c.d", "z"}}));
  EXPECT_EQ(job.resources().ranks(), 3);
  EXPECT_EQ(job.resources().layout(), "rows");
  EXPECT_THAT(job.training().adamw().betas(), ElementsAre(0.8, 0.9));
  EXPECT_THAT(error_of([] { resolve("", {"resources.rank=2"}); }),
              HasSubstr("--set: resources.rank: unknown key; did you mean ranks?"));
}

TEST(Job, APresetSetsBothGroupsAndAnyKeyOverridesIt) {
  const v1::Training burn = resolve(with_muon("preset: burn")).training();
  EXPECT_EQ(burn.muon().weight_decay(), 0);
  EXPECT_EQ(burn.adamw().eps(), 1e-5);
  EXPECT_EQ(burn.adamw().weight_decay(), 1e-4);

  const v1::Training dion =
      resolve(
          with_muon(
              "preset: dion, lr: 0.5, nesterov: true, schedule: {type: linear, final_lr: 0.25}") +
          "  adamw: {lr: 0.125}")
          .training();
  EXPECT_TRUE(dion.muon().nesterov());
  EXPECT_EQ(dion.adamw().weight_decay(), 0.01);
  EXPECT_EQ(dion.adamw().schedule().type(), "linear");
  EXPECT_EQ(dion.adamw().schedule().final_lr(), 0.0625);

  EXPECT_EQ(resolve(with_muon("lr: 0.5")).training().adamw().lr(), 1e-3);
  EXPECT_FALSE(
      resolve(with_muon("preset: deepmd, ns_coefficients: you")).training().muon().enable_gram());
  EXPECT_FALSE(resolve(with_muon("lr: 1"), {"training.optimizer=adamw"}).training().has_muon());
}

TEST(Job, PastedDeepmdBlocksEqualTheirNativeSpelling) {
  const std::string pasted = R"(  muon: {ns_precision: fp32}
"optimizer": {
	"type": "HybridMuon", "muon_momentum": 0.9, "adam_beta2": 0.99, "weight_decay": -1,
	"muon_mode": "FLAT", "magma_muon": false, "flash_muon": true, "_comment": "a", "_comment": "b"
}
"learning_rate": {"type": "cosine", "start_lr": 0.5, "stop_lr": null, "stop_lr_ratio": 0.25, "warmup_ratio": 0.1}
)";
  const std::string native =
      with_muon(
          "preset: deepmd, ns_precision: fp32, lr: 0.5, momentum: 0.9, weight_decay: 0, "
          "muon_mode: flat, magma: false, "
          "schedule: {type: cosine, final_lr: 0.125, warmup_steps: 10, count_from: 0}") +
      "  adamw: {betas: [0.9, 0.99]}";
  EXPECT_EQ(to_json(resolve(pasted)), to_json(resolve(native)));

  EXPECT_THAT(error_of([&] { resolve(pasted, {"training.muon.momentum=0.8"}); }),
              HasSubstr(":9: optimizer.momentum: is the same setting as training.muon.momentum"));
  EXPECT_THAT(error_of([&] { resolve(pasted, {"training.adamw.lr=0.1"}); }), HasSubstr("keep one"));
  EXPECT_THAT(error_of([&] { resolve(pasted, {"learning_rate.stop_lr=0"}); }),
              HasSubstr("exactly one"));
}

}  // namespace
}  // namespace muond
