// verify, train, describe and doctor, as a user calls them.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include "cli/token_file.h"
#include "common/error.h"
#include "common/json.h"
#include "support/files.h"
#include "support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;
using Words = std::vector<std::string>;

Words demo(const std::string& command, const Words& more) {
  Words words = {command, "--model", fixture("demo/model.json"), "--config", fixture("demo/zero2-muon.json"),
                 "--json"};
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

Json::Value expect_pass(const Words& arguments) {
  const Outcome outcome = run_lockstep(arguments);
  EXPECT_EQ(outcome.exit_code, 0) << outcome.out << outcome.err;
  EXPECT_EQ(outcome.json()["verdict"], "pass");
  return outcome.json();
}

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

TEST(Verify, PassesOnRealProcessesInEveryStage) {
  for (const std::string stage : {"0", "1", "2", "3"}) {
    const Json::Value json =
        expect_pass(demo("verify", {"--backend", "cpu", "--ranks", "3", "--precision", "fp64", "--seq-len",
                                    "8", "--steps", "2", "--set", "zero_optimization.stage=" + stage, "--set",
                                    "zero_optimization.stage3_param_persistence_threshold=100"}));
    EXPECT_LE(json["worst_error"].asDouble(), 1e-9);
    EXPECT_EQ(json["losses"].size(), 2U);
  }
}

TEST(Verify, PassesOnRealProcessesWithExpertsAndSplitSequences) {
  const std::vector<Words> layouts = {
      {"lockstep.expert_parallel_size=4"},
      {"lockstep.expert_parallel_size=2", "lockstep.weight_parallel_size=2", "zero_optimization.stage=0"},
      {"lockstep.weight_parallel_size=2", "zero_optimization.overlap_comm=false",
       "zero_optimization.stage=0"},
      {"sequence_parallel_size=4", "lockstep.fpdt_chunk_size=5", "lockstep.fpdt_offload=true",
       "lockstep.recompute=true"},
      {"sequence_parallel_size=2", "lockstep.expert_parallel_size=2", "zero_optimization.stage=3"}};
  for (const Words& layout : layouts) {
    Words arguments = {"verify",      "--json",
                       "--backend",   "cpu",
                       "--ranks",     "4",
                       "--precision", "fp64",
                       "--seq-len",   "13",
                       "--steps",     "2",
                       "--model",     fixture("demo/experts.json"),
                       "--config",    fixture("demo/zero2-muon.json")};
    for (const std::string& setting : layout) arguments.insert(arguments.end(), {"--set", setting});
    EXPECT_LE(expect_pass(arguments)["worst_error"].asDouble(), 1e-9);
  }
}

TEST(Eval, GivesTransformersLossForEachSavedModel) {
  SKIP_WITHOUT_DATA();
  for (const auto& model : std::filesystem::directory_iterator(data_dir() / "models")) {
    const Json::Value expected = read_json_file(model.path() / "expected.json");
    const Json::Value& rows = expected["input_ids"];
    std::string bytes;
    for (const Json::Value& row : rows) {
      for (const Json::Value& id : row) bytes += static_cast<char>(narrow<uint8_t>(id.asInt()));
    }
    const TempDir folder;
    const Json::Value json =
        expect_pass({"eval", "--json", "--model", model.path(), "--data",
                     folder.write("ids.npy", npy_of(bytes, rows.size())), "--precision", "fp64", "--set",
                     fmt::format("train_micro_batch_size_per_gpu={}", rows.size())});
    EXPECT_NEAR(json["loss"].asDouble(), expected["loss"].asDouble(), 1e-9) << model;
  }
}

TEST(Eval, GivesTheLossThatTrainingStartsFromOnAnyRanks) {
  const double first =
      expect_pass(demo("train", {"--precision", "fp64", "--steps", "1"}))["losses"][0].asDouble();
  const Json::Value json =
      expect_pass(demo("eval", {"--precision", "fp64", "--samples", "4", "--ranks", "3"}));
  EXPECT_NEAR(json["loss"].asDouble(), first, 1e-12);
  EXPECT_EQ(json["labels"], 4 * 31);
  EXPECT_TRUE(expect_pass(demo("eval", {"--samples", "0"}))["loss"].isNull());
}

TEST(Describe, PrintsGroupedLayersAndTheirShards) {
  const Outcome outcome =
      run_lockstep({"describe", "--model", fixture("demo/experts.json"), "--ranks", "4", "--set",
                    "lockstep.expert_parallel_size=2", "--set", "lockstep.weight_parallel_size=2"});
  EXPECT_THAT(outcome.out, HasSubstr("experts [3, 5) on ranks 1 to 3, 2 apart: gate_up [2, 24, 32], down [2, "
                                     "32, 12]; gathered for each use, kept in 2 shards"));
}

TEST(Verify, ItsTraceAndItsCaseGiveTheSameResult) {
  const TempDir folder;
  const std::string trace = folder.path() / "trace";
  const std::string saved = folder.path() / "case.json";
  const std::string junit = folder.path() / "junit.xml";
  const Json::Value first = expect_pass(demo("verify", {"--ranks", "2", "--seed", "5", "--save-trace", trace,
                                                        "--save-case", saved, "--junit", junit}));
  for (const Json::Value& again :
       {expect_pass({"verify", saved, "--json"}), expect_pass({"check", trace, "--json"})}) {
    EXPECT_EQ(again["losses"], first["losses"]);
    EXPECT_EQ(again["worst_error"], first["worst_error"]);
  }
  EXPECT_THAT(read_bytes(junit), HasSubstr("failures=\"0\""));
}

TEST(Train, RealAndSimulatedRanksGiveTheSameBits) {
  for (const std::string ranks : {"1", "3"}) {
    const auto train = [&](const std::string& backend) {
      return expect_pass(
          demo("train", {"--ranks", ranks, "--backend", backend, "--steps", "4", "--threads", "1"}));
    };
    const Json::Value real = train("cpu");
    EXPECT_EQ(real["losses"], train("sim")["losses"]);
    EXPECT_EQ(real["losses"].size(), 4U);
    EXPECT_GT(real["tokens_per_second"].asDouble(), 0);
    EXPECT_GT(real["peak_bytes_per_rank"].asInt64(), real["peak_device_bytes_per_rank"].asInt64());
  }
}

Outcome under_mpirun(const Words& arguments) {
  Words command = {"mpirun",
                   "--allow-run-as-root",
                   "--oversubscribe",
                   "--mca",
                   "btl",
                   "self,vader",
                   "--mca",
                   "pml",
                   "ob1",
                   "-np",
                   "2",
                   lockstep_binary()};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return run_program(command);
}

TEST(Train, JoinsTheJobThatItIsIn) {
  const Outcome joined = under_mpirun(demo("train", {"--steps", "2"}));
  ASSERT_EQ(joined.exit_code, 0) << joined.err;
  EXPECT_EQ(joined.json()["losses"], expect_pass(demo("train", {"--steps", "2", "--ranks", "2"}))["losses"]);
}

TEST(Train, AGuardIsShownOnceByAWholeJob) {
  const Words arguments = demo("train", {"--set", "zero_optimization.zero_quantized_gradients=true"});
  const Outcome outcome = under_mpirun(arguments);
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_EQ(outcome.json()["guard"], "muon-quantized-gradients");
  EXPECT_EQ(occurrences(outcome.err, "lockstep: "), 1) << outcome.err;
}

// Sends rank 1 of an endless job a signal, once it is training. The job's ranks are known by its folder.
Outcome train_until_rank_1_gets(const std::string& signal) {
  constexpr const char* kScript = R"sh(
    signal=$1; export TMPDIR=$2; shift 2
    "$@" 2> "$TMPDIR/log" &
    until grep -qs ' s\] step' "$TMPDIR/log"; do kill -0 $! || exit 99; sleep 0.1; done
    for process in /proc/[0-9]*; do
      [ "$process/exe" -ef "$1" ] && grep -qsz "^LOCKSTEP_JOB_DIR=$TMPDIR" "$process/environ" &&
        grep -qsz '^OMPI_COMM_WORLD_RANK=1$' "$process/environ" && kill "-$signal" "${process#/proc/}"
    done
    wait $!; status=$?; cat "$TMPDIR/log" >&2; exit $status)sh";
  const TempDir folder;
  Words command = {"sh", "-c", kScript, "script", signal, folder.path(), lockstep_binary()};
  for (const std::string& word :
       demo("train", {"--ranks", "2", "--steps", "1000000", "--set", "lockstep.timeout_seconds=4"})) {
    command.push_back(word);
  }
  return run_program(command);
}

TEST(Train, ARankThatDiesEndsTheJobAndIsNamedOnce) {
  const Outcome outcome = train_until_rank_1_gets("KILL");
  EXPECT_EQ(outcome.exit_code, 70) << outcome.err;
  EXPECT_EQ(occurrences(outcome.err, "rank 1 died of signal 9"), 1) << outcome.err;
  EXPECT_EQ(occurrences(outcome.err, "lockstep: "), 1) << outcome.err;
}

TEST(Train, ARankThatStallsMissesTheDeadlineAndIsNamed) {
  const Outcome outcome = train_until_rank_1_gets("STOP");
  EXPECT_EQ(outcome.exit_code, 1) << outcome.err;
  EXPECT_THAT(outcome.json()["error"].asString(), HasSubstr("for rank 1 in collective"));
}

TEST(BadFiles, AreRefusedByName) {
  const TempDir folder;
  const std::string model = read_bytes(fixture("demo/model.json"));
  const std::string config = fixture("demo/zero2-muon.json");
  const auto expect_refused = [&](const std::filesystem::path& culprit, Words arguments) {
    arguments.insert(arguments.end(), {"--json", "--ranks", "2", "--backend", "cpu"});
    const Outcome outcome = run_lockstep(arguments);
    EXPECT_EQ(outcome.exit_code, 2) << outcome.err;
    EXPECT_THAT(outcome.json()["error"].asString(), HasSubstr(culprit.string()));
    EXPECT_EQ(occurrences(outcome.err, "lockstep: "), 1) << outcome.err;
  };
  const std::filesystem::path oversized = folder.write("oversized.json", "{");
  std::filesystem::resize_file(oversized, int64_t{1} << 32);
  for (const auto& file :
       {folder.path() / "missing.json", folder.write("truncated.json", model.substr(0, 60)),
        folder.write("list.json", "[1, 2]"), oversized}) {
    expect_refused(file, {"verify", "--model", file, "--config", config});
    expect_refused(file, {"train", "--model", fixture("demo/model.json"), "--config", file});
    expect_refused(file,
                   {"train", "--model", fixture("demo/model.json"), "--config", config, "--data", file});
    expect_refused(file, {"verify", file});
  }
  folder.write("cut/config.json", model);
  const auto weights = folder.write("cut/model.safetensors", std::string("\x40\0\0\0\0\0\0\0{\"model", 15));
  expect_refused(weights, {"verify", "--model", weights.parent_path(), "--config", config});
  const auto vast =
      folder.write("vast.json", R"({"model_type": "llama", "vocab_size": 1000000, "hidden_size": 65536,
      "intermediate_size": 262144, "num_hidden_layers": 500, "num_attention_heads": 64})");
  expect_refused(vast, {"train", "--model", vast, "--config", config});
}

TEST(Describe, CountsExactlyAndPlansWhatTrainAllocates) {
  const Json::Value json = expect_pass(demo("describe", {"--ranks", "1"}));
  EXPECT_EQ(json["parameters"], 256 * 64 + 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 176 * 64 + 2 * 64) + 64);
  EXPECT_EQ(json["memory"][0]["bytes"],
            expect_pass(demo("train", {"--steps", "1"}))["peak_device_bytes_per_rank"]);
}

TEST(Doctor, TriesEachBackEnd) {
  const Json::Value backends = expect_pass({"doctor", "--json"})["backends"];
  EXPECT_TRUE(backends["sim"]["available"].asBool());
  EXPECT_TRUE(backends["cpu"]["available"].asBool());
  const Outcome without_mpirun = run_program({"env", "PATH=/nowhere", lockstep_binary(), "doctor", "--json"});
  EXPECT_THAT(without_mpirun.json()["backends"]["cpu"]["detail"].asString(),
              HasSubstr("mpirun is not on PATH"));
}

}  // namespace
}  // namespace lockstep::testing
