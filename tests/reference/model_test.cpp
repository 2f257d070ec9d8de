#include "reference/model.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "common/json.h"
#include "common/model_config.h"
#include "common/record.h"
#include "common/weights.h"
#include "support/files.h"

namespace lockstep::reference {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::Pointwise;
using Values = std::vector<std::vector<double>>;  // By parameter.

ModelSpec small_model() {
  return {.vocab_size = 7,
          .hidden_size = 6,
          .intermediate_size = 5,
          .layer_count = 2,
          .head_count = 2,
          .kv_head_count = 2,
          .head_dim = 4,
          .initializer_range = 0.4};
}

ModelSpec sparse_model() {
  ModelSpec spec = small_model();
  spec.model_type = "mixtral";
  spec.experts = {.count = 3, .per_token = 2, .width = 3, .balancing_weight = 0.3, .layers = {true, true}};
  return spec;
}

TokenBatch random_tokens(int64_t sequences, int64_t length, int64_t vocab_size) {
  std::mt19937 random(1);
  TokenBatch batch{length};
  for (int64_t i = 0; i < sequences * length; ++i)
    batch.ids.push_back(static_cast<int64_t>(random() % vocab_size));
  batch.labels = batch.ids;
  return batch;
}

Values read_weights(const ModelSpec& spec, const WeightSource& source) {
  Values weights;
  for (const ParameterSpec& parameter : spec.parameters()) {
    weights.push_back(source.read(parameter, 0, element_count(parameter.shape)).values());
  }
  return weights;
}

struct Problem {
  explicit Problem(const ModelSpec& model, int64_t sequences = 2, int64_t length = 5)
      : spec(model),
        weights(read_weights(spec, *seeded_weights(spec, 3))),
        batch(random_tokens(sequences, length, spec.vocab_size)) {}

  ModelSpec spec;
  Values weights;
  TokenBatch batch;
};

struct Outcome {
  PassResult pass;
  Values gradients;  // Of the mean loss.
};

template <typename T = double>
Outcome solve(const Problem& problem, const TransformerOptions& options = {},
              const std::optional<PassNoise>& noise = {}) {
  const std::vector<ParameterSpec> parameters = problem.spec.parameters();
  Transformer<T> model(
      problem.spec, [&](int i) { return Tensor::from(problem.weights[i], parameters[i].shape); }, options);
  Outcome outcome{{}, Values(parameters.size())};
  std::vector<int> deliveries(parameters.size());
  const auto labels = static_cast<double>(std::max<size_t>(1, problem.batch.labelled_rows().size()));
  const auto sink = [&](int i, std::span<const T> gradient) {
    ++deliveries[i];
    EXPECT_EQ(gradient.size(), problem.weights[i].size());
    outcome.gradients[i].assign(gradient.begin(), gradient.end());
  };
  outcome.pass = model.run(problem.batch, 1 / labels, sink, noise);
  EXPECT_THAT(deliveries, Each(1));
  return outcome;
}

// A central difference of fourth order, for one element.
double slope(Problem& problem, size_t parameter, size_t element) {
  constexpr double kStep = 1e-4;
  double& weight = problem.weights[parameter][element];
  const double original = weight;
  const auto loss_at = [&](double steps) {
    weight = original + steps * kStep;
    return solve(problem).pass.loss();
  };
  const double result = (8 * (loss_at(1) - loss_at(-1)) - (loss_at(2) - loss_at(-2))) / (12 * kStep);
  weight = original;
  return result;
}

void expect_gradients_match_differences(Problem problem, size_t stride = 1) {
  const Values gradients = solve(problem).gradients;
  const std::vector<ParameterSpec> parameters = problem.spec.parameters();
  for (size_t i = 0; i < parameters.size(); ++i) {
    double largest = 0;
    for (size_t j = 0; j < gradients[i].size(); j += stride) {
      ASSERT_NEAR(gradients[i][j], slope(problem, i, j), 1e-9) << parameters[i].name << " element " << j;
      largest = std::max(largest, std::abs(gradients[i][j]));
    }
    const bool feeds_nothing =
        problem.spec.intermediate_size == 0 && parameters[i].name.find("post_") != std::string::npos;
    EXPECT_TRUE(gradients[i].empty() || feeds_nothing || largest > 1e-6)
        << parameters[i].name << " is too small to be tested";
  }
}

struct Feature {
  const char* name;
  void (*apply)(ModelSpec&);
};

const Feature kFeatures[] = {
    {"GroupedQueries", [](ModelSpec& m) { m.head_count = 4; }},
    {"TiedHead", [](ModelSpec& m) { m.tied_head = true; }},
    {"Biases", [](ModelSpec& m) { m.qkv_bias = m.output_bias = m.mlp_bias = true; }},
    {"QueryAndKeyNorms", [](ModelSpec& m) { m.qk_norm = true; }},
    {"LargeEpsilon", [](ModelSpec& m) { m.rms_norm_eps = 0.1; }},
    {"LinearRope", [](ModelSpec& m) { m.rope = {.scaling = RopeSpec::Scaling::kLinear, .factor = 3}; }},
    {"Llama3Rope",
     [](ModelSpec& m) {
       m.rope = {100, RopeSpec::Scaling::kLlama3, 8, 16};
     }},
    {"YarnRope",
     [](ModelSpec& m) {
       m.rope = {100, RopeSpec::Scaling::kYarn, 4, 64};
       m.rope.attention_factor = 1.2;
     }},
    {"WindowInOneLayer",
     [](ModelSpec& m) {
       m.sliding_windows = {2, 0};
     }},
    {"Experts", [](ModelSpec& m) { m = sparse_model(); }},
    {"StackedExperts", [](ModelSpec& m) { m = sparse_model().in_form(ExpertForm::kStacked); }},
    {"RawExpertWeightsInOneLayer",
     [](ModelSpec& m) {
       m.experts = {.count = 3, .per_token = 2, .width = 3, .renormalise = false, .layers = {true, false}};
     }},
    {"OnlyBalancingTrainsTheRouter",
     [](ModelSpec& m) {
       m.experts = {.count = 2, .per_token = 1, .width = 3, .balancing_weight = 1, .layers = {true, false}};
     }},
    {"Adapters",
     [](ModelSpec& m) {
       m.adapters = {{"model.layers.0.self_attn.q_proj", 2, 1}, {"model.layers.1.mlp.down_proj", 0.5, 3}};
     }},
    {"AdaptersOnATiedHeadAndAnExpert",
     [](ModelSpec& m) {
       m = sparse_model();
       m.tied_head = true;
       m.adapters = {{"lm_head", 2, 2}, {"model.layers.0.block_sparse_moe.experts.1.w3", 2, 2}};
     }},
    {"NoFeedForward", [](ModelSpec& m) { m.intermediate_size = 0; }},
    {"NoLayers", [](ModelSpec& m) { m.layer_count = 0; }},
};

class ModelFeature : public ::testing::TestWithParam<Feature> {};

TEST_P(ModelFeature, ChangesTheLossAndHasTheGradientOfFiniteDifferences) {
  ModelSpec spec = small_model();
  GetParam().apply(spec);
  EXPECT_GT(std::abs(solve(Problem(spec)).pass.loss() - solve(Problem(small_model())).pass.loss()), 1e-6);
  expect_gradients_match_differences(Problem(spec));
}

INSTANTIATE_TEST_SUITE_P(All, ModelFeature, ::testing::ValuesIn(kFeatures),
                         [](const auto& test) { return test.param.name; });

TEST(Model, MasksPositionsAndDocumentsHaveTheGradientOfFiniteDifferences) {
  Problem problem(sparse_model());
  problem.spec.sliding_windows = {0, 2};
  double loss = solve(problem).pass.loss();
  const auto add = [&](std::vector<int64_t>& tensor, std::vector<int64_t> values) {
    tensor = std::move(values);
    const double before = std::exchange(loss, solve(problem).pass.loss());
    EXPECT_GT(std::abs(loss - before), 1e-6);
  };
  add(problem.batch.mask, {0, 0, 1, 1, 1, 1, 1, 1, 1, 0});
  add(problem.batch.positions, {0, 0, 3, 4, 9, 0, 1, 0, 2, 3});
  add(problem.batch.documents, {0, 0, 0, 0, 0, 7, 7, 2, 2, 2});
  expect_gradients_match_differences(problem);
}

// The bias keeps the base's output near 8, where bf16's spacing is at least 1/32.
TEST(Model, AReplayLosesAnAdaptersBranchOfUnderHalfASpacing) {
  ModelSpec spec = small_model();
  spec.qkv_bias = true;
  spec.adapters = {{"model.layers.0.self_attn.v_proj", 0, 1}};
  Problem problem(spec, 4, 50);
  const std::vector<ParameterSpec> parameters = spec.parameters();
  const ParameterSpec bias = {"model.layers.0.self_attn.v_proj.bias", {8}};
  problem.weights.at(std::find(parameters.begin(), parameters.end(), bias) - parameters.begin()).assign(8, 8);
  const auto losses_at = [&](double scaling) {
    problem.spec.adapters[0].scaling = scaling;
    return solve<float>(problem, {}, PassNoise{DType::kBF16, 1}).pass.token_losses;
  };
  EXPECT_EQ(losses_at(0.003), losses_at(0));
  EXPECT_NE(losses_at(1), losses_at(0));
}

// The rows are longer than a block of queries.
TEST(Model, PackedOrPaddedDocumentsHaveTheLossesThatTheyHaveAlone) {
  constexpr int64_t kFirst = 70;
  constexpr int64_t kSecond = 80;
  Problem packed(small_model(), 1, kFirst + kSecond);
  packed.spec.sliding_windows = {0, 9};
  Problem alone = packed;
  Problem padded = packed;
  alone.batch = {kSecond, {packed.batch.ids.begin() + kFirst, packed.batch.ids.end()}};
  alone.batch.labels = alone.batch.ids;
  for (int64_t row = 0; row < kFirst + kSecond; ++row) padded.batch.mask.push_back(row < kFirst ? 0 : 1);
  packed.batch.documents = padded.batch.mask;
  for (const Problem* problem : {&packed, &padded}) {
    std::vector<double> losses = solve(*problem).pass.token_losses;
    losses.erase(losses.begin(), losses.begin() + kFirst);
    EXPECT_THAT(losses, Pointwise(DoubleNear(1e-12), solve(alone).pass.token_losses));
  }
}

TEST(Model, GivenChoicesAndDropsHaveTheGradientOfFiniteDifferences) {
  Problem problem(sparse_model());
  const PassResult free = solve(problem).pass;
  problem.batch.routings = {solve(problem, {.expert_capacity_factor = 0.6}).pass.routers[0].routing, {}};
  ASSERT_THAT(problem.batch.routings[0].drops, ::testing::Contains(1));
  for (int64_t& expert : problem.batch.routings[0].choices) expert = (expert + 1) % 3;
  EXPECT_GT(std::abs(solve(problem).pass.loss() - free.loss()), 1e-4);
  expect_gradients_match_differences(problem);
}

TEST(Model, AnIdleExpertGetsAZeroGradient) {
  Problem problem(sparse_model(), 1, 2);
  problem.batch.routings = {{.choices = {0, 2, 2, 0}}, {}};
  const Values gradients = solve(problem).gradients;
  const std::vector<ParameterSpec> parameters = problem.spec.parameters();
  for (const int64_t expert : {0, 1, 2}) {
    const ParameterSpec down = problem.spec.expert_matrix(0, expert, kExpertDown).stored;
    const auto position = std::find(parameters.begin(), parameters.end(), down) - parameters.begin();
    EXPECT_EQ(gradients.at(position) == std::vector<double>(18), expert == 1);
  }
}

TEST(Routing, TheLowestIndexAndTheEarliestAssignmentWinTies) {
  const ExpertSpec experts = {.count = 3, .per_token = 2};
  EXPECT_THAT(choose_experts(experts, std::vector{0.3, 0.3, 0.4, 0.1, 0.7, 0.2}),
              ::testing::ElementsAre(0, 2, 1, 2));
  EXPECT_THAT(choose_drops(experts, 2, std::vector<int64_t>{0, 1, 0, 2, 0, 1},
                           std::vector{0.5, 0.5, 0.5, 0.5, 0.9, 0.1}),
              ::testing::ElementsAre(0, 0, 1, 0, 0, 0));
  EXPECT_EQ(expert_capacity(experts, 1, 5), 4);
  EXPECT_EQ(expert_capacity(experts, 0, 5), 5);
  EXPECT_EQ(expert_capacity(experts, 1e300, 5), 5);
}

// With one label at the first position, only that token has a part in any gradient.
TEST(Model, OneTokensPartIsTheWholeGradient) {
  ModelSpec spec = sparse_model().in_form(ExpertForm::kStacked);
  spec.experts.balancing_weight = 0;
  spec.qkv_bias = true;
  const Outcome outcome = solve(Problem(spec, 1, 2), {.keep_token_squares = true});
  for (size_t i = 0; i < outcome.gradients.size(); ++i) {
    double squares = 0;
    for (const double value : outcome.gradients[i]) squares += value * value;
    EXPECT_NEAR(outcome.pass.token_squares[i], squares, 1e-12 * squares) << spec.parameters()[i].name;
  }
}

TEST(Model, LastLogitsPredictTheNextToken) {
  Problem problem(sparse_model(), 1, 5);
  const double loss = solve(problem).pass.token_losses.back();
  const int64_t next = problem.batch.ids.back();
  problem.batch = random_tokens(1, 4, problem.spec.vocab_size);
  const std::vector<double> logits = solve(problem, {.keep_last_logits = true}).pass.last_logits;
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  EXPECT_NEAR(std::log(sum) - logits.at(next), loss, 1e-14);
}

TEST(Model, IgnoredLabelsAndFirstLabelsAreLeftOut) {
  Problem problem(small_model());
  const std::vector<double> all = solve(problem).pass.token_losses;
  ASSERT_EQ(all.size(), 8);
  problem.batch.labels[0] = problem.batch.labels[2] = problem.batch.labels[9] = kIgnoredLabel;
  const std::vector<double> kept = {all[0], all[2], all[3], all[4], all[5], all[6]};
  EXPECT_THAT(solve(problem).pass.token_losses, Pointwise(DoubleNear(1e-14), kept));
  expect_gradients_match_differences(problem);
}

TEST(Model, WithoutLabelsEverythingIsZero) {
  Problem masked(small_model());
  std::fill(masked.batch.labels.begin(), masked.batch.labels.end(), kIgnoredLabel);
  for (const Problem& problem : {masked, Problem(small_model(), 3, 1)}) {
    const Outcome outcome = solve(problem);
    EXPECT_EQ(outcome.pass.loss(), 0);
    EXPECT_THAT(outcome.gradients, Each(::testing::AllOf(::testing::Not(::testing::IsEmpty()), Each(0.0))));
  }
}

TEST(Model, PaddingRowGetsOnlyTheHeadsGradient) {
  Problem untied(small_model());
  untied.spec.pad_token_id = untied.batch.ids[1];
  untied.weights.back() = untied.weights.front();
  Problem tied = untied;
  tied.spec.tied_head = true;
  tied.weights.pop_back();
  const Values apart = solve(untied).gradients;
  const Values together = solve(tied).gradients;
  for (int64_t column = 0; column < tied.spec.hidden_size; ++column) {
    const int64_t element = untied.batch.ids[1] * tied.spec.hidden_size + column;
    EXPECT_GT(std::abs(slope(untied, 0, element)), 1e-6);
    EXPECT_EQ(apart.front()[element], 0);
    EXPECT_EQ(together.front()[element], apart.back()[element]);
  }
}

TEST(Model, ATokenReachesExactlyThePositionsInItsWindow) {
  ModelSpec spec = small_model();
  spec.layer_count = 1;
  spec.sliding_windows = {70};
  Problem problem(spec, 2, 150);
  const std::vector<double> before = solve(problem).pass.token_losses;
  problem.batch.ids[60] = (problem.batch.ids[60] + 1) % spec.vocab_size;
  const std::vector<double> after = solve(problem).pass.token_losses;
  for (size_t t = 0; t < before.size(); ++t) EXPECT_EQ(before[t] != after[t], 60 <= t && t < 130) << t;
}

TEST(Model, LongSequencesHaveTheGradientOfFiniteDifferences) {
  ModelSpec spec = small_model();
  spec.head_count = 4;
  spec.sliding_windows = {0, 40};
  expect_gradients_match_differences(Problem(spec, 2, 140), 5);
}

TEST(Model, ThreadsAndBudgetsChangeNoBit) {
  ModelSpec spec = sparse_model();
  spec.experts.layers = {true, false};
  spec.vocab_size = 700;
  spec.intermediate_size = 400;
  spec.head_dim = 16;
  const Problem problem(spec, 2, 200);
  const TransformerOptions lean{.threads = 3, .weight_budget_bytes = 0, .activation_budget_bytes = 0};
  EXPECT_EQ(solve(problem).gradients, solve(problem, lean).gradients);
  const PassNoise noise{DType::kBF16, 5};
  EXPECT_EQ(solve<float>(problem, {}, noise).gradients, solve<float>(problem, lean, noise).gradients);
}

TEST(Model, AGradientThatIsWantedAloneIsTheSame) {
  for (const bool tied : {false, true}) {
    ModelSpec spec = tied ? small_model() : sparse_model().in_form(ExpertForm::kStacked);
    spec.tied_head = tied;
    spec.qkv_bias = true;
    const Problem problem(spec);
    const Outcome whole = solve(problem);
    const std::vector<ParameterSpec> parameters = spec.parameters();
    Transformer<double> model(spec,
                              [&](int i) { return Tensor::from(problem.weights[i], parameters[i].shape); });
    for (size_t chosen = 0; chosen < parameters.size(); ++chosen) {
      std::vector<bool> wanted(parameters.size());
      wanted[chosen] = true;
      Values delivered;
      const auto sink = [&](int, std::span<const double> g) { delivered.emplace_back(g.begin(), g.end()); };
      model.run(problem.batch, 1.0 / static_cast<double>(whole.pass.token_losses.size()), sink, {}, wanted);
      EXPECT_EQ(delivered, Values{whole.gradients[chosen]}) << parameters[chosen].name;
    }
  }
}

TEST(Model, LogitsTakenInPartsGiveTheSameResult) {
  const Problem problem(small_model());
  const Outcome whole = solve(problem);
  const Outcome parts = solve(problem, {.logit_budget_bytes = 3 * problem.spec.vocab_size * 8});
  EXPECT_THAT(parts.pass.token_losses, Pointwise(DoubleNear(1e-14), whole.pass.token_losses));
  for (size_t i = 0; i < whole.gradients.size(); ++i) {
    EXPECT_THAT(parts.gradients[i], Pointwise(DoubleNear(1e-14), whole.gradients[i]));
  }
}

void expect_stored_loss(const std::string& name) {
  const ModelFiles files = open_model(testing::data_dir() / "models" / name);
  const Json::Value expected = read_json_file(files.weights_dir / "expected.json");
  Problem problem(parse_model_config(files.config, files.config_file.string()));
  problem.weights = read_weights(problem.spec, *stored_weights(files.weights_dir, problem.spec, 0));
  problem.batch = {expected["input_ids"][0].size()};
  for (const Json::Value& sequence : expected["input_ids"]) {
    for (const Json::Value& id : sequence) problem.batch.ids.push_back(id.asInt64());
  }
  problem.batch.labels = problem.batch.ids;
  EXPECT_NEAR(solve(problem).pass.loss(), expected["loss"].asDouble(), 1e-13) << name;
}

TEST(Model, GivesTheLossOfTransformersOnStoredModels) {
  SKIP_WITHOUT_DATA();
  expect_stored_loss("llama-tiny");
  expect_stored_loss("mixtral-tiny");
}

}  // namespace
}  // namespace lockstep::reference
