#include <gmock/gmock.h>

#include <set>

#include "common/json.h"
#include "common/safetensors.h"
#include "support/files.h"
#include "support/process.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

// A copy of one step of SGD that PyTorch took.
class Check : public ::testing::Test {
 protected:
  Check() { fs::copy(fixture("transformers/fp64-149"), trace_, fs::copy_options::recursive); }

  void edit_header(const std::function<void(Json::Value&)>& change) const {
    Json::Value header = read_json_file(trace_ / "trace.json");
    change(header);
    write_text_file(trace_ / "trace.json", to_json_text(header));
  }

  Outcome check(std::vector<std::string> options = {}) const {
    options.insert(options.begin(), {"check", trace_, "--json"});
    return run_lockstep(options);
  }

  void expect_refused(const std::string& named, const std::vector<std::string>& options = {}) const {
    const Outcome outcome = check(options);
    EXPECT_EQ(outcome.exit_code, 2) << outcome.out;
    EXPECT_EQ(outcome.json()["verdict"], "refused");
    EXPECT_THAT(outcome.json()["error"].asString(), HasSubstr(named));
  }

  const TempDir dir_;
  const fs::path trace_ = dir_.path() / "trace";
  const fs::path last_file_ = trace_ / "step-1/rank-0.safetensors";
};

TEST_F(Check, PassesARightTraceAndSaysWhatItJudged) {
  const Outcome outcome = check({"--require", "forward,backward"});
  EXPECT_EQ(outcome.exit_code, 0) << outcome.out;
  EXPECT_THAT(outcome.json()["subject"].asString(), HasSubstr("torch"));
  EXPECT_GT(outcome.json()["losses"][0].asDouble(), 0);
  EXPECT_THAT(outcome.json()["notes"][0].asString(), HasSubstr("held to fp32"));
  EXPECT_THAT(run_lockstep({"check", trace_}).out, HasSubstr("pass: 1 step within rounding"));
}

// Two updates each, in fp64, made by fixtures/recorded/make.py. They pin the reference to PyTorch.
TEST(RecordedFixtures, PassWithEveryLinkChecked) {
  for (const char* name : {"adamw-packed", "adam-lora-padded", "nesterov-experts", "muon-resumed"}) {
    const Outcome outcome = run_lockstep({"check", fixture(std::string("recorded/") + name), "--json",
                                          "--require", "forward,backward,norm,state,update"});
    EXPECT_EQ(outcome.exit_code, 0) << name << outcome.out;
    const Json::Value quantities = outcome.json()["quantities"];
    EXPECT_LT(quantities["gradient"]["worst_error"].asDouble(), 1e-5) << name;
    // PyTorch runs Newton-Schulz in bf16.
    const char* exact = std::string_view(name).starts_with("muon") ? "momentum" : "update";
    EXPECT_GT(quantities[exact]["comparisons"].asInt(), 0) << name;
    EXPECT_LT(quantities[exact]["worst_error"].asDouble(), 1e-12) << name;
  }
}

TEST_F(Check, FailsAWrongRateUnlessThatIsAllowed) {
  edit_header([](Json::Value& header) { header["groups"][0]["lr"][0] = 0.05; });
  const fs::path junit = dir_.path() / "junit.xml";
  const Outcome outcome = check({"--junit", junit});
  EXPECT_EQ(outcome.exit_code, 1);
  const std::string cause = outcome.json()["findings"][0]["cause"].asString();
  EXPECT_THAT(cause, HasSubstr("-scaled"));
  EXPECT_THAT(read_bytes(junit), HasSubstr("multiplied by 2"));
  EXPECT_EQ(check({"--allow", cause}).exit_code, 0);
  EXPECT_EQ(check({"--allow", "wrong-weight-decay"}).exit_code, 1);
}

TEST_F(Check, ARequiredCheckThatCannotBeMadeIsExit3) {
  edit_header([](Json::Value& header) { header.removeMember("model"); });
  EXPECT_EQ(check().exit_code, 0);
  const Outcome outcome = check({"--require", "backward"});
  EXPECT_EQ(outcome.exit_code, 3);
  EXPECT_EQ(outcome.json()["verdict"], "unchecked");
  EXPECT_THAT(outcome.json()["reason"].asString(), HasSubstr("no model"));
}

TEST_F(Check, AModelThatCannotBeComputedLeavesTheUpdateToJudge) {
  edit_header([](Json::Value& header) { header["model"]["model_type"] = "mamba"; });
  const Outcome outcome = check();
  EXPECT_EQ(outcome.exit_code, 0);
  EXPECT_THAT(outcome.json()["not_checked"]["backward"].asString(), HasSubstr("mamba"));
}

TEST_F(Check, RefusesUnknownNamesAndListsTheKnown) {
  expect_refused("step-counter-offset", {"--allow", "everything"});
  expect_refused("backward", {"--require", "everything"});
}

TEST_F(Check, RefusesAMissingTruncatedOrOversizedFile) {
  const auto size = fs::file_size(last_file_);
  for (const auto wrong : {size + 8, size - 1, size / 4, size * 0}) {
    fs::resize_file(last_file_, wrong);
    expect_refused(last_file_);
  }
  fs::remove(last_file_);
  expect_refused(last_file_);
  fs::resize_file(trace_ / "trace.json", 100);
  expect_refused(trace_ / "trace.json");
  fs::remove_all(trace_);
  expect_refused(trace_);
}

TEST_F(Check, RefusesAMisshapenOrMissingTensor) {
  const SafetensorsFile file(last_file_);
  std::unordered_map<std::string, Tensor> tensors;
  for (const auto& [key, entry] : file.entries())
    tensors[key] = Tensor::from(file.read(key).values(), entry.shape);
  tensors["weight/model.norm.weight"] = Tensor::scalar(1);
  write_safetensors(last_file_, tensors);
  expect_refused(last_file_.string() + ": tensor");
  tensors.erase("weight/model.norm.weight");
  write_safetensors(last_file_, tensors);
  expect_refused(last_file_.string() + ": tensor");
}

TEST(CheckRealRuns, GivesTheExpectedVerdictsParametersAndCauses) {
  SKIP_WITHOUT_DATA();
  int wrong = 0;
  int explained = 0;
  for (const auto& entry : fs::recursive_directory_iterator(data_dir() / "traces")) {
    if (entry.path().filename() != "expected.json") continue;
    const fs::path trace = entry.path().parent_path();
    const Json::Value expected = read_json_file(entry.path());
    const Json::Value report = run_lockstep({"check", trace, "--json"}).json();
    EXPECT_EQ(report["verdict"], expected["verdict"]) << trace;
    if (report["verdict"] != "fail") continue;
    ++wrong;
    explained += report["findings"][0]["cause"].isString() ? 1 : 0;
    if (!expected.isMember("parameters")) continue;
    std::set<Json::Value> named;
    for (const Json::Value& finding : report["findings"]) named.insert(finding["parameter"]);
    named.erase(Json::Value());
    EXPECT_EQ(named, std::set<Json::Value>(expected["parameters"].begin(), expected["parameters"].end()))
        << trace;
  }
  EXPECT_GT(wrong, 0);
  EXPECT_GE(28 * explained, 24 * wrong);
}

}  // namespace
}  // namespace lockstep::testing
