// Outside subjects, played by a shell loop that trains with lockstep's own engine and misbehaves on demand.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <csignal>
#include <map>
#include <sstream>

#include "common/json.h"
#include "common/safetensors.h"
#include "support/files.h"
#include "support/process.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::Pair;
using ::testing::UnorderedElementsAre;

constexpr const char* kFeatures = R"({"ranks": {"only": "1|2"}, "layers": {"only": "0"}, "accumulation": {},
  "stage": {}, "clipping": {}, "decay": {}, "tuned": {"key": "mine.tuned", "values": "~no:1 yes:1"}})";

// Each runs before a case is trained. `has` looks for text in the case, and `wrong` goes to the engine.
constexpr const char* kNoClipIn2 = R"(has '"stage": 2' && wrong="$wrong --set gradient_clipping=0";)";
constexpr const char* kNoClipWhenTuned = R"(has '"tuned"' && wrong="$wrong --set gradient_clipping=0";)";
constexpr const char* kAlwaysFast = R"(wrong="$wrong --set optimizer.params.lr=0.5";)";
constexpr const char* kCrashIn3 = R"(has '"stage": 3' && { echo "about to fall" >&2; kill -SEGV $$; };)";

class Subjects : public ::testing::Test {
 protected:
  std::string mock(const std::string& behaviour, const std::string& features = kFeatures) const {
    Json::Value greeting = parse_json(R"({"protocol": 1, "name": "mock 1.0", "scripts": true})", "greeting");
    greeting["features"] = parse_json(features, "features");
    return "exec sh " +
           dir.write("mock.sh", fmt::format(R"(cd '{}'; echo $$ >> launches
say() {{ echo "[rank0]: @lockstep $1"; }}
has() {{ grep -q "$1" "$case/case.json"; }}
echo 'chatter'; say '{}'
while read -r request; do
  case=$(echo "$request" | cut -d '"' -f 4); script=$(echo "$request" | cut -d '"' -f 8); wrong=
  if [ -n "$script" ]; then echo false > "$script"; say '{{"result": "done", "shows_fault": true}}'; continue; fi
  {}
  '{}' verify "$case/case.json" --threads 1 --save-trace "$case/trace" $wrong
  say '{{"result": "done"}}'
done)",
                                            dir.path().string(), to_json_text(greeting, /*indented=*/false),
                                            behaviour, lockstep_binary()))
               .string();
  }

  Outcome fuzz(const std::string& command, std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(),
                     {"fuzz", "--json", "--out", dir.path() / "out", "--subject-cmd", command});
    return run_lockstep(arguments);
  }

  Outcome verify(const std::string& command, std::vector<std::string> arguments = {}) const {
    arguments.insert(arguments.begin(), {"verify", "--json", "--model", fixture("demo/model.json"),
                                         "--config", fixture("demo/zero2-muon.json"), "--ranks", "2",
                                         "--seq-len", "6", "--steps", "2", "--subject-cmd", command});
    return run_lockstep(arguments);
  }

  std::vector<int> pids(const std::string& file) const {
    std::istringstream text(read_bytes(dir.path() / file));
    return {std::istream_iterator<int>(text), {}};
  }

  const TempDir dir;
};

std::multimap<std::string, std::string> needs_by_kind(const Json::Value& report) {
  std::multimap<std::string, std::string> causes;
  for (const Json::Value& failure : report["failures"])
    causes.emplace(failure["kind"].asString(), failure["needs"].asString());
  return causes;
}

TEST_F(Subjects, ARightOnePassesInOneLaunchAndGetsOnlyItsOwnFeatures) {
  const Outcome outcome = fuzz(mock(R"(cat "$case/case.json" >> seen;)"), {"--cases", "20"});
  ASSERT_EQ(outcome.exit_code, 0) << outcome.out;
  EXPECT_EQ(outcome.json()["subject"], "mock 1.0");
  EXPECT_GE(outcome.json()["cases"].asInt(), 18);
  EXPECT_EQ(pids("launches").size(), 1);
  const std::string seen = read_bytes(dir.path() / "seen");
  EXPECT_THAT(seen, HasSubstr(R"("tuned": "yes")"));
  for (const char* text : {"Muon", "bf16", "offload", R"("ranks": 3)"})
    EXPECT_THAT(seen, ::testing::Not(HasSubstr(text)));
}

TEST_F(Subjects, TheRequestHoldsWhatTheEngineTrainsOn) {
  ASSERT_EQ(verify(mock(R"(cp -r "$case" request;)"), {"--save-trace", dir.path() / "trace"}).exit_code, 0);
  const SafetensorsFile recorded(dir.path() / "trace/step-1/rank-1.safetensors");
  const Tensor ids = SafetensorsFile(dir.path() / "request/batches.safetensors").read("input_ids");
  const std::vector<int64_t> all = ids.values<int64_t>();
  const std::vector<int64_t> last =
      recorded.read(fmt::format("input_ids/{}", ids.shape()[1] - 1)).values<int64_t>();
  EXPECT_EQ(std::vector(all.end() - std::ssize(last), all.end()), last);
  EXPECT_EQ(read_json_file(dir.path() / "request/recipe.json")["groups"],
            read_json_file(dir.path() / "trace/trace.json")["groups"]);
  const std::string name = "model.norm.weight";
  const SafetensorsFile first(dir.path() / "trace/step-0/rank-0.safetensors");
  const Tensor weight = first.read("weight/" + name);
  const Tensor given = SafetensorsFile(dir.path() / "request/weights.safetensors").read(name);
  EXPECT_TRUE(Tensor::from(given.values(), given.shape(), weight.dtype()).same_bits(weight));
}

TEST_F(Subjects, TwoBugsWithOneSymptomAreTwoCauses) {
  const std::string command = mock(std::string(kNoClipIn2) + kNoClipWhenTuned);
  const Json::Value report = fuzz(command, {"--cases", "24", "--only", "clipping=tight,ranks=1"}).json();
  EXPECT_THAT(needs_by_kind(report),
              UnorderedElementsAre(Pair("clip-skipped", "stage=2"), Pair("clip-skipped", "tuned=yes")));
  int cases = 0;
  for (const Json::Value& failure : report["failures"]) {
    cases += failure["cases"].asInt();
    EXPECT_EQ(read_json_file(failure["case"].asString())["model"]["vocab_size"], 5);
    EXPECT_EQ(read_bytes(failure["script"].asString()), "false\n");
    EXPECT_EQ(failure["script_shows_fault"], true);
    const std::string replay = failure["replay"].asString();
    const Outcome again = run_program({"sh", "-c", lockstep_binary() + replay.substr(replay.find(' '))});
    EXPECT_EQ(again.exit_code, 1);
    EXPECT_THAT(again.out, HasSubstr("clip-skipped"));
  }
  EXPECT_EQ(cases, report["failed"].asInt());
}

TEST_F(Subjects, ABugInEveryCaseHidesNoCrashAndTheSubjectIsRelaunched) {
  const Outcome outcome =
      fuzz(mock(std::string(kAlwaysFast) + kCrashIn3), {"--cases", "12", "--only", "decay=0"});
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(needs_by_kind(outcome.json()),
              ElementsAre(Pair("crash: Segmentation fault", "stage=3"), Pair("gradient-scaled", "")));
  EXPECT_THAT(outcome.out, HasSubstr("about to fall"));
  EXPECT_GT(pids("launches").size(), 1);
}

TEST_F(Subjects, AHangIsAFindingAndLeavesNoProcess) {
  const Outcome outcome = verify(mock(R"((setsid sh -c 'echo $$ >> launches; exec sleep 900' &)
    until [ $(wc -l < launches) = 2 ]; do sleep 0.01; done; sleep 900 & echo $! >> launches; wait;)"),
                                 {"--subject-timeout", "2"});
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(outcome.err, HasSubstr("hang: it gave no answer in 2 s"));
  for (const int pid : pids("launches")) EXPECT_NE(kill(pid, 0), 0) << pid;
}

TEST_F(Subjects, NothingOutlivesAKilledLockstep) {
  const std::string command =
      mock(R"(setsid sleep 900 & echo $! >> launches; kill $PPID; touch busy; wait;)");
  const char* script =
      R"(cd "$1"; TMPDIR=. "$2" fuzz --subject-cmd "$3" & until [ -e busy ]; do sleep 0.01; done
    kill -9 $!; for pid in $(cat launches); do while kill -0 "$pid"; do sleep 0.01; done; done)";
  EXPECT_EQ(run_program({"timeout", "120", "sh", "-c", script, "sh", dir.path(), lockstep_binary(), command})
                .exit_code,
            0);
  EXPECT_EQ(pids("launches").size(), 2);
}

TEST_F(Subjects, ARefusalIsNoFinding) {
  const std::string refuse = R"({ say '{"result": "refused", "message": "no stage 3 here"}'; continue; };)";
  const Outcome some = fuzz(mock(R"(has '"stage": 3' && )" + refuse), {"--cases", "12"});
  EXPECT_EQ(some.exit_code, 0);
  EXPECT_GT(some.json()["refused"].asInt(), 0);
  EXPECT_EQ(some.json()["refused_by_reason"]["no stage N here"], some.json()["refused"]);
  EXPECT_EQ(fuzz(mock(refuse), {"--cases", "3"}).exit_code, 3);
  EXPECT_EQ(verify(mock(refuse)).exit_code, 2);
}

TEST_F(Subjects, AFailureThatDoesNotComeAgainIsStillReported) {
  const Json::Value report = fuzz(mock("[ -e fell ] || { touch fell; exit 5; };"), {"--cases", "2"}).json();
  EXPECT_THAT(needs_by_kind(report), ElementsAre(Key("crash: exit status 5")));
  EXPECT_EQ(report["failures"][0]["state"], "intermittent");
}

TEST_F(Subjects, ATraceOfAnotherRunOrNoneIsAFinding) {
  for (const auto& [behaviour, message] :
       {std::pair(R"(wrong="--steps 1";)", "steps is 1, but the case has 2"),
        {R"(wrong='--set lockstep.frozen_parameters=["*norm*"]';)", "same parameters"},
        {R"(say '{"result": "done"}'; continue;)", "trace"}}) {
    const Outcome outcome = verify(mock(behaviour));
    EXPECT_EQ(outcome.exit_code, 1) << behaviour;
    EXPECT_THAT(outcome.err, ::testing::AllOf(HasSubstr("bad trace"), HasSubstr(message)));
  }
}

TEST_F(Subjects, BreachesOfTheProtocolAreNamed) {
  const auto expect = [&](const std::string& command, int exit_code, const char* message) {
    const Outcome outcome = fuzz(command, {"--cases", "1"});
    EXPECT_EQ(outcome.exit_code, exit_code) << message;
    EXPECT_THAT(outcome.err, HasSubstr(message));
  };
  expect("echo 'No module named torch' >&2; exit 1", 3, "No module named torch");
  expect(R"(echo '@lockstep {"protocol": 2}')", 2, "protocol is 2");
  expect(mock("say '{junk'; continue;"), 2, "the subject's answer");
  expect(mock(R"(say '{"result": "fine"}'; continue;)"), 2, "result");
  expect(mock("", R"({"stages": {}})"), 2, "stages is none of lockstep's own");
  expect(mock("", R"({"stage": {"only": "4"}})"), 2, "4 is no value");
  expect(mock("", R"({"stage": {"values": "0:1"}})"), 2, "takes no");
  expect(mock("", R"({"mine": {"key": "a.b", "values": "x"}})"), 2, "label=value");
  expect(mock("", R"({"ranks": {"needs": "stage=1"}})"), 2, "earlier");
}

TEST_F(Subjects, ABaselineLetsOldFailuresPassButNotTheSameSymptomInOtherCases) {
  const Outcome old = fuzz(mock(kNoClipIn2), {"--cases", "16", "--seed", "4", "--only",
                                              "clipping=tight,ranks=1", "--shrink-seconds", "0"});
  ASSERT_EQ(old.exit_code, 1);
  EXPECT_EQ(old.json()["failures"][0]["state"], "unshrunk");
  const std::vector<std::string> gate = {"--baseline", dir.write("baseline.json", old.out)};

  const Outcome same = fuzz(mock(kNoClipIn2), gate);
  EXPECT_EQ(same.exit_code, 0) << same.out;
  EXPECT_EQ(same.json()["known_failures"], old.json()["failed"]);
  EXPECT_EQ(same.json()["search"], old.json()["search"]);

  const Outcome worse = fuzz(mock(std::string(kNoClipIn2) + kNoClipWhenTuned), gate);
  EXPECT_EQ(worse.exit_code, 1);
  EXPECT_THAT(needs_by_kind(worse.json()), ElementsAre(Pair("clip-skipped", "tuned=yes")));

  const Outcome flaky = fuzz(
      mock(R"(has '"tuned"' && ! [ -e once ] && touch once && wrong="--set gradient_clipping=0";)"), gate);
  EXPECT_EQ(flaky.exit_code, 0);
  EXPECT_EQ(flaky.json()["failed"], 1);

  const Outcome other_cases = fuzz(mock("", R"({"clipping": {}})"), gate);
  EXPECT_EQ(other_cases.exit_code, 2);
  EXPECT_THAT(other_cases.err, HasSubstr("make a new baseline"));
}

TEST_F(Subjects, ABaselineGatesTheEngineToo) {
  const auto run = [&](std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), {"fuzz", "--json", "--out", dir.path(), "--max-failures", "99"});
    return run_lockstep(arguments);
  };
  const char* bug = "zero2-accum-keeps-last-microbatch";
  const fs::path clean =
      dir.write("clean.json", run({"--cases", "10", "--only", "stage=2,accumulation,fp64"}).out);
  const Outcome broken = run({"--baseline", clean, "--plant", bug});
  EXPECT_EQ(broken.exit_code, 1);
  const Outcome known = run({"--baseline", dir.write("broken.json", broken.out), "--plant", bug});
  EXPECT_EQ(known.exit_code, 0);
  EXPECT_GT(known.json()["known_failures"].asInt(), 0);
  EXPECT_THAT(known.json()["failures"], IsEmpty());
  EXPECT_THAT(run({"--baseline", dir.write("other.json", "{}")}).err,
              HasSubstr("is not the report of a search"));
}

}  // namespace
}  // namespace lockstep::testing
