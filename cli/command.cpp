#include "cli/command.h"

#include <fmt/core.h>

#include <boost/core/demangle.hpp>
#include <chrono>
#include <memory>

#include "common/error.h"
#include "engine/backends/sim_timeline.h"

namespace lockstep::cli {

std::string_view verdict_name(Exit exit) {
  switch (exit) {
    case Exit::kPass:
      return "pass";
    case Exit::kFail:
      return "fail";
    case Exit::kRefused:
      return "refused";
    case Exit::kUnchecked:
      return "unchecked";
    case Exit::kInternal:
      break;
  }
  return "internal";
}

Outcome error_outcome(Exit exit, const std::string& message) {
  Outcome outcome{exit};
  outcome.json["error"] = message;
  return outcome;
}

Outcome outcome_of_current_exception() {
  try {
    throw;
  } catch (const InputError& error) {
    Outcome outcome = error_outcome(Exit::kRefused, error.what());
    if (!error.guard().empty()) outcome.json["guard"] = error.guard();
    return outcome;
  } catch (const UnavailableError& error) {
    return error_outcome(Exit::kUnchecked, error.what());
  } catch (const std::bad_alloc&) {
    return error_outcome(Exit::kUnchecked,
                         "out of memory; use a smaller model or batch, or a larger machine");
  } catch (const engine::SimFailure& failure) {
    Outcome outcome = error_outcome(Exit::kFail, failure.what());
    outcome.figures["timelines"] = failure.timelines;
    return outcome;
  } catch (const RunFailure& error) {
    return error_outcome(Exit::kFail, error.what());
  } catch (const std::exception& error) {
    return error_outcome(
        Exit::kInternal,
        fmt::format("internal error ({}): {}", boost::core::demangle(typeid(error).name()), error.what()));
  }
}

std::function<void(std::string_view)> make_progress() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kInterval(5);
  const Clock::time_point start = Clock::now();
  return [=, next = std::make_shared<Clock::time_point>(start + kInterval)](std::string_view doing) {
    const Clock::time_point now = Clock::now();
    if (now < *next) return;
    *next = now + kInterval;
    // Unlike fmt::print, this does not throw: work must not be lost because nobody reads any more.
    std::fputs(
        fmt::format("[{:4.0f} s] {}\n", std::chrono::duration<double>(now - start).count(), doing).c_str(),
        stderr);
  };
}

}  // namespace lockstep::cli
