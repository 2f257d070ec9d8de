#include "properties/subjects/subject.h"

#include <fmt/format.h>

#include <cstring>
#include <deque>
#include <fstream>

#include "common/field.h"
#include "common/json.h"
#include "properties/subjects/request.h"

namespace lockstep::properties::subjects {
namespace {

namespace fs = std::filesystem;

constexpr int kProtocol = 1;
constexpr std::string_view kMark = "@lockstep ";
constexpr std::string_view kOrigin = "the subject's answer";
constexpr std::array<std::string_view, 5> kResults = {"done", "refused", "unchecked", "crashed", "hung"};
constexpr std::chrono::seconds kGrace(5);

std::string last_lines(const fs::path& log) {
  constexpr size_t kLines = 8;
  constexpr size_t kWidth = 300;
  std::ifstream file(log);
  std::deque<std::string> lines;
  for (std::string line; std::getline(file, line);) {
    if (!line.empty()) lines.push_back("\n    " + line.substr(0, kWidth));
    if (lines.size() > kLines) lines.pop_front();
  }
  return fmt::format("{}", fmt::join(lines, ""));
}

std::string text_or_empty(const Field& field) { return field.present() ? field.text() : ""; }

}  // namespace

Subject::Subject(SubjectOptions options) : options_(std::move(options)) { idle_.push_back(launch()); }

std::unique_ptr<Subject::Launch> Subject::launch() {
  auto launch = std::make_unique<Launch>();
  launch->process.emplace(options_.command, launch->folder.path() / "log");
  const std::optional<Json::Value> greeting = listen(*launch, options_.start_seconds);
  if (!greeting) {
    throw UnavailableError(fmt::format("`{}` did not greet lockstep: {}", options_.command,
                                       bury(*launch, options_.start_seconds).message));
  }
  const Field root(*greeting, "the subject's greeting");
  if (root.object()["protocol"].integer() != kProtocol)
    root["protocol"].expected(fmt::format("{}, the one that this lockstep speaks", kProtocol));
  if (greeting_.isNull()) {  // The constructor's launch.
    name_ = root["name"].text();
    greeting_ = *greeting;
  }
  return launch;
}

std::optional<Json::Value> Subject::listen(Launch& launch, double seconds) {
  const Process::Deadline deadline =
      std::chrono::steady_clock::now() + std::chrono::milliseconds(static_cast<int64_t>(1000 * seconds));
  std::ofstream log(launch.folder.path() / "log", std::ios::app);
  while (const std::optional<std::string> line = launch.process->read_line(deadline)) {
    const size_t mark = line->find(kMark);  // Launchers put prefixes before a rank's lines.
    if (mark != std::string::npos) return parse_json(line->substr(mark + kMark.size()), std::string(kOrigin));
    log << *line << std::endl;
  }
  return std::nullopt;
}

Answer Subject::bury(Launch& launch, double seconds) {
  const bool hung = !launch.process->ended();
  const Process::Ending ending = launch.process->stop({});
  const std::lock_guard lock(mutex_);
  cpu_seconds_ += ending.cpu_seconds;
  const std::string log = last_lines(launch.folder.path() / "log");
  if (hung) return {Answer::Result::kHung, fmt::format("it gave no answer in {:g} s{}", seconds, log)};
  const std::string how =
      ending.status > 128 ? strsignal(ending.status - 128) : fmt::format("exit status {}", ending.status);
  return {Answer::Result::kCrashed, fmt::format("it ended with {}{}", how, log), how};
}

Answer Subject::ask(const Run& run, Json::Value request,
                    const std::function<void(const Json::Value&, const fs::path&)>& on_done) {
  std::unique_ptr<Launch> own;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    own = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!own) own = launch();
  const fs::path folder = own->folder.path() / "case";
  fs::remove_all(folder);
  fs::resize_file(own->folder.path() / "log", 0);
  write_request(run, folder);
  request["case"] = folder.string();
  own->process->write_line(to_json_text(request, /*indented=*/false));

  const std::optional<Json::Value> reply = listen(*own, options_.case_seconds);
  if (!reply) return bury(*own, options_.case_seconds);
  const Field root(*reply, kOrigin);
  Answer answer{static_cast<Answer::Result>(root.object()["result"].choice(kResults)),
                text_or_empty(root["message"]), text_or_empty(root["where"])};
  if (answer.result == Answer::Result::kDone) on_done(*reply, folder);
  const std::lock_guard lock(mutex_);
  if (root["relaunch"].flag_or(false)) {
    cpu_seconds_ += own->process->stop({}).cpu_seconds;
  } else {
    idle_.push_back(std::move(own));
  }
  return answer;
}

Answer Subject::train(const Run& run, const std::function<void(const fs::path&)>& use) {
  return ask(run, {}, [&](const Json::Value&, const fs::path& folder) { use(folder / "trace"); });
}

std::optional<bool> Subject::write_script(const Run& run, const fs::path& file) {
  if (!Field(greeting_, "the subject's greeting")["scripts"].flag_or(false)) return std::nullopt;
  std::error_code ignored;
  fs::remove(file, ignored);  // It would belong to the case file that has just been replaced.
  Json::Value request;
  request["script"] = fs::absolute(file).string();
  bool shows = false;
  ask(run, request, [&](const Json::Value& reply, const fs::path&) {
    shows = Field(reply, kOrigin)["shows_fault"].flag_or(false);
  });
  return fs::exists(file) ? std::optional(shows) : std::nullopt;
}

double Subject::stop() {
  const std::lock_guard lock(mutex_);
  for (const std::unique_ptr<Launch>& launch : idle_)
    cpu_seconds_ += launch->process->stop(kGrace).cpu_seconds;
  idle_.clear();
  return cpu_seconds_;
}

}  // namespace lockstep::properties::subjects
