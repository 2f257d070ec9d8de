#include <fmt/core.h>
#include <gmock/gmock.h>
#include <json/writer.h>

#include <regex>

#include "common/element_sample.h"
#include "common/json.h"
#include "common/safetensors.h"
#include "support/files.h"
#include "support/process.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Words = std::vector<std::string>;
using Tensors = std::unordered_map<std::string, Tensor>;

// A whole trace in memory, to be changed as a faulty or foreign trainer would have recorded it.
struct Trace {
  explicit Trace(const fs::path& folder) : header(read_json_file(folder / "trace.json")) {
    for (int step = 0; step <= header["steps"].asInt(); ++step) {
      steps.emplace_back(header["world_size"].asInt());
      for (int rank = 0; rank < std::ssize(steps[step]); ++rank) {
        const SafetensorsFile file(folder / fmt::format("step-{}/rank-{}.safetensors", step, rank));
        for (const auto& entry : file.entries()) steps[step][rank][entry.first] = file.read(entry.first);
      }
    }
  }

  using Change = std::function<void(std::string& key, Tensor& tensor)>;

  // Applies to every tensor whose key matches. An emptied key removes it.
  Trace& edit(const std::string& pattern, const Change& change, int first_step = 0, int last_step = 1000) {
    const std::regex matcher(pattern);
    for (int step = first_step; step <= last_step && step < std::ssize(steps); ++step) {
      for (Tensors& tensors : steps[step]) {
        Tensors edited;
        for (std::pair<std::string, Tensor> entry : tensors) {
          if (std::regex_search(entry.first, matcher)) change(entry.first, entry.second);
          if (!entry.first.empty()) edited.insert(entry);
        }
        tensors = edited;
      }
    }
    return *this;
  }

  Trace& drop(const std::string& pattern) {
    return edit(pattern, [](std::string& key, Tensor&) { key.clear(); });
  }

  Trace& scale(const std::string& pattern, double factor, int first_step = 0, int last_step = 1000) {
    const auto change = [&](std::string&, Tensor& tensor) {
      std::vector<double> values = tensor.values();
      for (double& value : values) value *= factor;
      tensor = Tensor::from(values, tensor.shape(), tensor.dtype());
    };
    return edit(pattern, change, first_step, last_step);
  }

  Trace& without_model() {
    header.removeMember("model");
    return *this;
  }

  // What a recorder of steps [begin, end) alone would have written.
  Trace& cut(int begin, int end) {
    steps = {steps.begin() + begin, steps.begin() + end + 1};
    header["start_step"] = begin;
    header["steps"] = end - begin;
    for (Json::Value& group : header["groups"]) {
      const Json::Value rates = std::exchange(group["lr"], Json::arrayValue);
      for (int step = begin; step < end; ++step) group["lr"].append(rates[step]);
    }
    return *this;
  }

  Json::Value header;
  std::vector<std::vector<Tensors>> steps;
};

class Diff : public ::testing::Test {
 protected:
  fs::path fresh() { return dir_.path() / std::to_string(++traces_); }

  // Four steps of a batch of 8. Later options override earlier ones.
  Trace train(int ranks, const Words& options = {}, const fs::path& model = {}) {
    const fs::path folder = fresh();
    Words words = {"verify",
                   "--model",
                   model.empty() ? model_ : model,
                   "--config",
                   config_,
                   "--threads",
                   "1",
                   "--steps",
                   "4",
                   "--seq-len",
                   "8",
                   "--ranks",
                   std::to_string(ranks),
                   "--save-trace",
                   folder};
    words.insert(words.end(), options.begin(), options.end());
    const Outcome outcome = run_lockstep(words);
    EXPECT_EQ(outcome.exit_code, 0) << outcome.out << outcome.err;
    return Trace(folder);
  }

  fs::path save(const Trace& trace) {
    fs::path folder = fresh();
    for (size_t step = 0; step < trace.steps.size(); ++step) {
      fs::create_directories(folder / fmt::format("step-{}", step));
      for (size_t rank = 0; rank < trace.steps[step].size(); ++rank)
        write_safetensors(folder / fmt::format("step-{}/rank-{}.safetensors", step, rank),
                          trace.steps[step][rank]);
    }
    write_text_file(folder / "trace.json", to_json_text(trace.header));
    return folder;
  }

  static Json::Value diff(const fs::path& a, const fs::path& b) {
    const Outcome outcome = run_lockstep({"diff", a, b, "--json", "--threads", "1"});
    Json::Value report = outcome.json();
    const std::map<std::string, int> codes = {
        {"pass", 0}, {"fail", 1}, {"refused", 2}, {"unchecked", 3}, {"internal", -1}};
    EXPECT_EQ(outcome.exit_code, codes.at(report["verdict"].asString())) << report;
    return report;
  }

  // The order of the two must not change the verdict.
  Json::Value diff(const Trace& a, const Trace& b) {
    const std::array folders = {save(a), save(b)};
    Json::Value report = diff(folders[0], folders[1]);
    EXPECT_EQ(diff(folders[1], folders[0])["verdict"], report["verdict"]) << report;
    return report;
  }

  void expect_equal(const Trace& a, const Trace& b) {
    const Json::Value report = diff(a, b);
    EXPECT_EQ(report["verdict"], "pass") << report;
  }

  // Returns the first finding.
  Json::Value expect_first(const Trace& a, const Trace& b, const char* stage, const std::string& cause,
                           int step = 0) {
    const Json::Value report = diff(a, b);
    EXPECT_EQ(report["first_difference"], stage) << report;
    EXPECT_EQ(report["findings"][0]["cause"].asString(), cause) << report;
    EXPECT_EQ(report["findings"][0]["step"], step) << report;
    return report["findings"][0];
  }

  static Words causes(const Json::Value& report) {
    Words names;
    for (const Json::Value& finding : report["findings"]) names.push_back(finding["cause"].asString());
    return names;
  }

  const TempDir dir_;
  int traces_ = 0;
  const fs::path model_ = dir_.write("model.json", R"({
    "model_type": "qwen2", "vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1})");
  const fs::path config_ = dir_.write("config.json", R"({
    "train_batch_size": 8, "gradient_clipping": 1, "zero_optimization": {"stage": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.001, "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.0003, "warmup_max_lr": 0.001, "warmup_num_steps": 20}}})");
};

TEST_F(Diff, OneGlobalBatchIsEqualOnAnyRanksInEachPrecisionAndOptimizer) {
  int seed = 0;
  for (const char* precision : {"fp64", "fp32", "bf16", "fp16"}) {
    for (const char* optimizer : {"AdamW", "SGD", "Muon"}) {
      SCOPED_TRACE(fmt::format("{} {}", precision, optimizer));
      Words options = {"--precision", precision,
                       "--seed",      std::to_string(++seed),
                       "--set",       fmt::format("optimizer.type={}", optimizer),
                       "--set",       "fp16.initial_scale_power=8"};
      Trace two = train(2, options);
      options.insert(options.end(),
                     {"--set", "gradient_accumulation_steps=2", "--set", "zero_optimization.stage=3"});
      Trace four = train(4, options);
      const Json::Value report = diff(save(two), save(four));
      EXPECT_EQ(report["verdict"], "pass") << report;
      EXPECT_EQ(report["checked"].size(), 6);
      EXPECT_GT(report["distances"][0]["gradient"].asDouble(), 0);
      EXPECT_EQ(diff(save(two.without_model().drop("^grad/")),
                     save(four.without_model().drop("^reduced_grad/")))["verdict"],
                "pass");
    }
  }
}

TEST_F(Diff, AlignsPrecisionsLengthsNamesAndGroups) {
  const Words muon = {"--set", "optimizer.type=Muon"};
  Trace wrapped = train(4, {muon[0], muon[1], "--precision", "bf16"}).without_model().cut(0, 3);
  wrapped.edit("model\\.|lm_head",
               [](std::string& key, Tensor&) { key.insert(key.rfind('/') + 1, "net.module._orig_mod."); });
  Json::Value& groups = wrapped.header["groups"];
  ASSERT_GE(groups.size(), 2);
  std::swap(groups[0], groups[1]);
  for (Json::Value& group : groups) {
    const Json::Value parameters = std::exchange(group["parameters"], Json::objectValue);
    for (const std::string& name : parameters.getMemberNames())
      group["parameters"]["net.module._orig_mod." + name] = parameters[name];
  }
  const Json::Value report = diff(train(1, muon), wrapped);
  EXPECT_EQ(report["verdict"], "pass") << report;
  EXPECT_EQ(report["steps"], 3);
}

TEST_F(Diff, AlignsStackedExpertsWithSingleOnes) {
  const Trace stacked(fixture("transformers/moe-fp32-31"));
  Trace single = Trace(stacked).without_model();
  const bool mixtral = stacked.header["model"]["model_type"] == "mixtral";
  const auto parts_of = [&](const std::string& name, const Shape& shape) {
    const std::string block = std::regex_replace(name, std::regex("\\.mlp\\.(?=experts|gate\\.)"),
                                                 mixtral ? ".block_sparse_moe." : ".mlp.");
    if (shape.size() != 3) return std::pair(Words{block}, shape);
    const bool down = name.ends_with("down_proj");
    Words names;
    for (int64_t expert = 0; expert < shape[0]; ++expert) {
      for (const std::string& matrix : down ? Words{mixtral ? "w2" : "down_proj"}
                                            : (mixtral ? Words{"w1", "w3"} : Words{"gate_proj", "up_proj"}))
        names.push_back(fmt::format("{}.{}.{}.weight", block.substr(0, block.rfind('.')), expert, matrix));
    }
    return std::pair(names, Shape{shape[1] / (down ? 1 : 2), shape[2]});
  };
  for (std::vector<Tensors>& step : single.steps) {
    for (const auto& [key, tensor] : std::exchange(step[0], {})) {
      const auto [names, shape] = parts_of(key, tensor.shape());
      for (int64_t i = 0; i < std::ssize(names); ++i) {
        step[0][names[i]] = names.size() == 1
                                ? tensor
                                : Tensor::from(std::span<const double>(tensor.values())
                                                   .subspan(i * element_count(shape), element_count(shape)),
                                               shape, tensor.dtype());
      }
    }
  }
  for (Json::Value& group : single.header["groups"]) {
    for (const std::string& name : std::exchange(group["parameters"], Json::objectValue).getMemberNames()) {
      const auto [names, shape] = parts_of(name, stacked.steps[0][0].at("weight/" + name).shape());
      for (const std::string& part : names) group["parameters"][part] = to_json_list(shape);
    }
  }
  ASSERT_GT(single.steps[0][0].size(), stacked.steps[0][0].size());
  expect_equal(stacked, single);
  single.scale("^weight/.*experts\\.1\\.(w3|up_proj)", 1.01);
  EXPECT_THAT(expect_first(stacked, single, "initial_state", "weights-differ")["parameter"].asString(),
              HasSubstr("experts.1."));
}

TEST_F(Diff, ComparesTheElementsThatBothSamplesHold) {
  const std::string name = "model.embed_tokens.weight";
  const auto sampled = [&](Trace trace, int64_t begin, int64_t end) {
    ElementSample sample;
    for (const auto& run : {std::array{begin, end}, std::array{end + 10, end + 50}}) {
      sample.append(run[0], run[1]);
      trace.header["sampled"][name].append(to_json_list(run));
    }
    return trace.without_model().edit(name,
                                      [&](std::string&, Tensor& tensor) { tensor = sample.gather(tensor); });
  };
  const Trace a = sampled(train(2), 0, 300);
  Trace b = sampled(train(4), 200, 700);
  expect_equal(a, b);
  EXPECT_EQ(expect_first(a, b.scale("^weight/" + name, 1.01), "initial_state", "weights-differ")["parameter"],
            name);
}

TEST_F(Diff, PaddingAndPackingLeaveSamplesTheSame) {
  const Trace plain = train(2).without_model();
  // Each micro-batch becomes one row: three masked tokens, its samples as documents, and two more pads.
  Trace packed = plain;
  for (int step = 0; step < 4; ++step) {
    for (Tensors& tensors : packed.steps[step]) {
      const std::vector<int64_t> old_ids = tensors.at("input_ids/0").values<int64_t>();
      const std::vector<int64_t> old_labels = tensors.at("labels/0").values<int64_t>();
      std::map<std::string, std::vector<int64_t>> rows;
      for (int64_t i = -3; i < std::ssize(old_ids) + 2; ++i) {
        const bool real = i >= 0 && i < std::ssize(old_ids);
        rows["input_ids/0"].push_back(real ? old_ids[i] : 0);
        rows["labels/0"].push_back(real && i % 8 != 0 ? old_labels[i] : -100);
        rows["attention_mask/0"].push_back(i >= 0 ? 1 : 0);
        rows["document_ids/0"].push_back(std::clamp<int64_t>(i / 8, 0, 3));
        rows["position_ids/0"].push_back(real ? i % 8 : 0);
      }
      for (const auto& [key, row] : rows) tensors[key] = Tensor::from(row, {1, std::ssize(row)});
    }
  }
  expect_equal(plain, packed);
  expect_first(packed, Trace(packed).drop("document_ids"), "samples", "labels-differ");
}

TEST_F(Diff, NamesTheSettingTheBatchSizeOrTheWeights) {
  const Trace base = train(2);
  const auto explanation = [&](const Words& options, const char* stage, const char* cause, int step = 0) {
    return expect_first(base, train(4, options), stage, cause, step)["explanation"].asString();
  };
  EXPECT_THAT(explanation({"--set", "train_batch_size=16"}, "global_batch", "batch-size-differs"),
              HasSubstr("8 samples in A"));
  EXPECT_THAT(explanation({"--set", "optimizer.params.eps=1e-6"}, "recipe", "setting-differs"),
              HasSubstr("eps is 1e-08 in A and 1e-06 in B"));
  EXPECT_THAT(explanation({"--set", "gradient_clipping=0"}, "recipe", "setting-differs"), HasSubstr("clip"));
  EXPECT_THAT(explanation({"--set", "scheduler.params.warmup_num_steps=10"}, "recipe", "setting-differs", 2),
              HasSubstr("lr is"));
  explanation({"--seed", "1"}, "initial_state", "weights-differ");
  Trace other = base;
  other.header["model"]["rms_norm_eps"] = 0.01;
  expect_first(base, other, "recipe", "model-differs");
}

TEST_F(Diff, NamesWhatIsWrongWithTheSamples) {
  const Trace base = train(2);
  const auto with_tokens = [&](const std::vector<std::array<int, 4>>& moves) {
    Trace trace = base;
    for (const auto& [step, rank, from_step, from_rank] : moves) {
      for (const char* key : {"input_ids/0", "labels/0"})
        trace.steps[step][rank][key] = base.steps[from_step][from_rank].at(key);
    }
    return trace;
  };
  const Json::Value repeated = expect_first(base, with_tokens({{0, 1, 0, 0}}), "samples", "samples-repeated");
  EXPECT_EQ(repeated["run"], "B");
  EXPECT_THAT(repeated["explanation"].asString(), HasSubstr("ranks 0 and 1"));
  expect_first(base, with_tokens({{1, 1, 2, 1}, {2, 1, 1, 1}}), "samples", "samples-reordered", 1);
  expect_first(base, with_tokens({{2, 0, 0, 0}, {2, 1, 0, 1}}), "samples", "samples-replayed", 2);
  Trace twins = Trace(base).drop("^input_ids|^labels");
  twins.edit(
      "^grad/", [&](std::string& key, Tensor& tensor) { tensor = base.steps[0][0].at(key); }, 0, 0);
  expect_first(base, twins, "samples", "samples-repeated");
  Trace unweighted = base;
  unweighted.steps[0][0]["loss_weight/0"] = Tensor::scalar(3);
  expect_first(base, unweighted, "global_batch", "labels-weighted-differently");
}

TEST_F(Diff, ABalancingLossDependsOnTheMicroBatches) {
  const auto balanced = [&](int ranks, int accumulation) {
    return train(ranks, {"--set", fmt::format("gradient_accumulation_steps={}", accumulation)},
                 fixture("demo/experts.json"));
  };
  expect_first(balanced(2, 1), balanced(4, 1), "global_batch", "micro-batches-differ");
  expect_equal(balanced(2, 2), balanced(4, 1));
}

TEST_F(Diff, NamesAGradientWithTheModelOrWithout) {
  Trace two = train(2, {"--precision", "bf16"}).drop("^grad/");
  Trace four = train(4, {"--precision", "bf16"}).drop("^grad/").scale("^reduced_grad/", 2, 1, 1);
  EXPECT_EQ(expect_first(two, four, "gradient", "gradient-scaled", 1)["run"], "B");
  // The optimizer's side alone shows nothing here: the state is absent, and Adam's first step hides the
  // scale.
  four = train(4, {"--set", "gradient_clipping=0", "--set", "optimizer.params.eps=1e-30"})
             .without_model()
             .drop("^grad/|^state/|grad_norm")
             .cut(0, 1)
             .scale("^reduced_grad/", 4);
  two = train(2, {"--set", "gradient_clipping=0", "--set", "optimizer.params.eps=1e-30"}).without_model();
  EXPECT_THAT(expect_first(two, four, "gradient", "gradient-scaled")["explanation"].asString(),
              HasSubstr("by 4"));
}

TEST_F(Diff, NamesTheRunWhoseLaterUpdateIsWrongThoughBothHaveDrifted) {
  Trace wrong = train(4, {"--precision", "bf16"});
  for (const char* kind : {"weight", "master"}) {
    const std::string key = fmt::format("{}/model.norm.weight", kind);
    for (size_t rank = 0; rank < 4 && wrong.steps[3][rank].contains(key); ++rank)
      wrong.steps[3][rank][key] = wrong.steps[2][rank][key];
  }
  const Json::Value finding =
      expect_first(wrong, train(2, {"--precision", "bf16"}), "update", "update-missing", 2);
  EXPECT_EQ(finding["run"], "A");
  EXPECT_EQ(finding["parameter"], "model.norm.weight");
}

TEST_F(Diff, ADepartureThatBothShareIsNoDifference) {
  std::array traces = {train(2), train(4)};
  for (Trace& trace : traces) {
    for (Json::Value& group : trace.header["groups"]) group["weight_decay"] = 0;
  }
  const Json::Value report = diff(traces[0], traces[1]);
  EXPECT_EQ(report["verdict"], "pass") << report;
  EXPECT_THAT(report["notes"][0].asString(), HasSubstr("wrong-weight-decay"));
}

TEST_F(Diff, DataThatCannotTellIsUnchecked) {
  const auto expect_unchecked = [&](const Trace& a, const Trace& b, const char* why) {
    const Json::Value report = diff(a, b);
    EXPECT_EQ(report["verdict"], "unchecked") << report;
    EXPECT_THAT(report["reason"].asString(), HasSubstr(why));
  };
  const Words slow = {"--precision", "bf16",
                      "--set",       "scheduler.params.warmup_min_lr=1e-10",
                      "--set",       "scheduler.params.warmup_max_lr=1e-10"};
  expect_unchecked(train(2, slow).drop("^master/"), train(4, slow).drop("^master/"),
                   "record the master weights");
  const Trace base = train(2);
  const Trace lost = Trace(base).scale("^(weight|master)/model.norm", std::nan(""), 2);
  expect_unchecked(lost, lost, "neither run's weights are finite");
  expect_unchecked(Trace(base).cut(0, 1), Trace(base).cut(3, 4), "never meet");
  expect_unchecked(Trace(base).cut(0, 2).drop("^state/"), Trace(base).cut(2, 4), "no optimizer state");
}

TEST_F(Diff, ARightResumePasses) {
  const Trace whole = train(2, {"--precision", "bf16"});
  for (const int saved_until : {2, 4}) {
    const Json::Value report = diff(Trace(whole).cut(0, saved_until), Trace(whole).cut(2, 4));
    EXPECT_EQ(report["verdict"], "pass") << report;
    EXPECT_EQ(report["resumed"], "B");
    EXPECT_EQ(report["steps"], saved_until - 2);
  }
}

TEST_F(Diff, NamesWhatAResumeLost) {
  const Trace whole = train(2, {"--precision", "bf16"});
  const Trace right = Trace(whole).cut(2, 4);
  Trace no_masters = right;
  for (auto& [key, tensor] : no_masters.steps[0][0]) {
    if (key.starts_with("master/"))
      tensor = Tensor::from(right.steps[0][0].at("weight" + key.substr(6)).values(), tensor.shape(),
                            tensor.dtype());
  }
  Trace rescheduled = right;
  rescheduled.header["groups"] = Trace(whole).cut(0, 2).header["groups"];
  Trace replaying = right;
  for (const int rank : {0, 1}) {
    for (const char* key : {"input_ids/0", "labels/0"})
      replaying.steps[0][rank][key] = whole.steps[0][rank].at(key);
  }
  Trace restarted = Trace(rescheduled).drop("^state/");
  restarted.header["start_step"] = 0;
  for (const int saved_until : {3, 4}) {
    Trace saved = Trace(whole).cut(0, saved_until);
    EXPECT_EQ(
        expect_first(saved, Trace(right).scale("^state/", 0, 0, 0), "initial_state", "state-lost")["run"],
        "B");
    expect_first(saved, Trace(right).scale("^state/exp_avg_sq/model.norm", 1.01, 0, 0), "initial_state",
                 "state-differs");
    expect_first(saved, rescheduled, "recipe", "schedule-reset");
    EXPECT_THAT(causes(diff(saved, restarted)),
                ElementsAre("schedule-reset", "step-counter-reset", "state-lost"));
  }
  const Trace ended = Trace(whole).cut(0, 2);
  for (const Trace& saved : {whole, ended}) {
    expect_first(saved, no_masters, "initial_state", "masters-lost");
    expect_first(saved, replaying, "samples", "samples-replayed");
    EXPECT_THAT(causes(diff(saved, restarted)), Contains("state-lost"));
  }
}

TEST_F(Diff, WritesJUnitAndRefusesABadTrace) {
  const fs::path trace = save(train(2));
  const fs::path junit = dir_.path() / "junit.xml";
  const Outcome outcome =
      run_lockstep({"diff", trace, save(train(2, {"--set", "train_batch_size=4"})), "--junit", junit});
  EXPECT_THAT(outcome.out, HasSubstr("fail: the runs first differ in global batch, at step 0"));
  EXPECT_THAT(read_bytes(junit), HasSubstr("8 samples in A"));
  EXPECT_THAT(run_lockstep({"diff", trace, trace}).out, HasSubstr("agree exactly over 4 steps"));
  EXPECT_THAT(diff(trace, dir_.path() / "none")["error"].asString(), HasSubstr("none/trace.json"));
}

TEST_F(Diff, TellsRealBuggyCommitsFromTheirFixes) {
  SKIP_WITHOUT_DATA();
  std::map<std::string, std::vector<fs::path>> scenarios;
  for (const auto& entry : fs::directory_iterator(data_dir() / "traces/deepspeed")) {
    const std::string name = entry.path().filename();
    scenarios[name.substr(0, name.rfind('-'))].push_back(entry.path());
    EXPECT_NE(diff(entry.path(), entry.path())["verdict"], "fail") << name;
  }
  int pairs = 0;
  for (const auto& [scenario, traces] : scenarios) {
    if (traces.size() != 2) continue;
    const auto verdict = [](const fs::path& trace) {
      return read_json_file(trace / "expected.json")["verdict"];
    };
    if (verdict(traces[0]) == verdict(traces[1])) continue;
    ++pairs;
    const Json::Value report = diff(traces[0], traces[1]);
    EXPECT_EQ(report["findings"][0]["run"], verdict(traces[0]) == "fail" ? "A" : "B") << report;
    EXPECT_TRUE(report["findings"][0]["cause"].isString()) << report;
  }
  EXPECT_GT(pairs, 0);
}

}  // namespace
}  // namespace lockstep::testing
