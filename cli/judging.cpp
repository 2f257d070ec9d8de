#include "cli/judging.h"

#include <malloc.h>
#include <omp.h>

#include <CLI/CLI.hpp>

namespace lockstep::cli {

void add_judging_options(CLI::App& parser, oracles::VerifierOptions& options) {
  parser.add_option("--allow", options.allowed_causes, "Accept this departure, and judge the rest")
      ->type_name("CAUSE")
      ->delimiter(',')
      ->allow_extra_args(false);
  parser.add_option("--require", options.required_checks, "Exit 3 unless this check could be made")
      ->type_name("CHECK")
      ->delimiter(',')
      ->allow_extra_args(false);
  options.surveys = true;
  parser.final_callback([&] { options.draws = wants_page(parser); });
}

void add_threads_option(CLI::App& parser, oracles::VerifierOptions& options) {
  options.threads = omp_get_max_threads();
  parser.add_option("--threads", options.threads, "Threads to use; all cores by default")
      ->check(CLI::Range(1, 1024));
}

bool wants_page(const CLI::App& parser) {
  const CLI::Option* page = parser.get_option_no_throw("--html");
  return page != nullptr && page->count() > 0;
}

void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // The largest that glibc takes.
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}

Exit exit_of(oracles::Verdict verdict) {
  if (verdict == oracles::Verdict::kUnchecked) return Exit::kUnchecked;
  return verdict == oracles::Verdict::kPass ? Exit::kPass : Exit::kFail;
}

Outcome outcome_of(const oracles::Report& report) {
  return {.exit = exit_of(report.verdict),
          .text = to_text(report),
          .json = to_json(report),
          .junit = to_junit(report),
          .figures = report.figures};
}

}  // namespace lockstep::cli
