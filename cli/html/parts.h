// What the pages of several commands are made of. Each takes a command's JSON, or a part of it.
#pragma once

#include "cli/html/markup.h"

namespace lockstep::cli::html {

// `tone` is a verdict's name, or empty.
void add_tile(Node tiles, std::string_view label, std::string_view value, std::string_view tone = {});
void add_check(Node checks, std::string_view name, std::string_view tone, std::string_view remark);
// The error, the bound and where they are.
void add_finding_details(Node card, const Json::Value& finding);
void add_notes(Node card, const Json::Value& notes);

// The body of each command's page. The first is also that of a run which ended in an error.
void add_verification(Node page, const Json::Value& report, const Json::Value& figures);
void add_diff(Node page, const Json::Value& report, const Json::Value& figures);
void add_fuzz(Node page, const Json::Value& report);
void add_repro(Node page, const Json::Value& report, const Json::Value& figures);

}  // namespace lockstep::cli::html
