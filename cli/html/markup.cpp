#include "cli/html/markup.h"

#include <fmt/core.h>

#include <cmath>
#include <sstream>

#include "oracles/report.h"

namespace lockstep::cli::html {
namespace {

// A subject's output or a name can be of any length.
constexpr size_t kLongestText = 20'000;

std::string serialised(const pugi::xml_document& document) {
  std::ostringstream out;
  document.save(out, "", pugi::format_raw | pugi::format_no_declaration | pugi::format_no_empty_element_tags);
  return out.str();
}

}  // namespace

Node Node::add(const char* tag, std::string_view classes) const {
  const Node child(pugi::xml_node(node_).append_child(tag));
  return classes.empty() ? child : child.set("class", classes);
}

Node Node::add(const char* tag, std::string_view classes, std::string_view text) const {
  return add(tag, classes).text(text);
}

Node Node::shape(const char* tag, std::string_view classes, Numbers attributes) const {
  const Node child = add(tag, classes);
  for (const auto& [name, value] : attributes) child.set(name, fmt::format("{:.4g}", value));
  return child;
}

Node Node::text(std::string_view text) const {
  std::string shown;
  for (std::string_view rest = text.substr(0, kLongestText); !rest.empty();) {
    const size_t end = std::min(rest.find('\n'), rest.size());
    shown += oracles::printable(rest.substr(0, end)) + (end < rest.size() ? "\n" : "");
    rest.remove_prefix(std::min(end + 1, rest.size()));
  }
  if (text.size() > kLongestText) shown += " … (cut; see --json)";
  pugi::xml_node(node_).append_child(pugi::node_pcdata).set_value(shown.c_str());
  return *this;
}

Node Node::set(const char* attribute, std::string_view value) const {
  pugi::xml_node(node_).append_attribute(attribute) = oracles::printable(value).c_str();
  return *this;
}

Document::Document(std::string_view title) : body_(Node(tree_).add("body").add("main")) {
  Node(head_).add("title", "", title);
}

std::string Document::to_text() const {
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"/><meta name="viewport" content="width=device-width, initial-scale=1"/>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'"/>
{}<style>{}</style></head>
{}</html>
)",
                     serialised(head_), kStyle, serialised(tree_));
}

Node section(Node parent, std::string_view title, std::string_view caption) {
  const Node card = parent.add("section");
  card.add("h2", "", title);
  if (!caption.empty()) card.add("p", "caption", caption);
  return card;
}

Node table(Node parent, std::initializer_list<std::string_view> headings) {
  const Node whole = parent.add("div", "scroll").add("table");
  const Node row = whole.add("thead").add("tr");
  for (const std::string_view heading : headings) row.add("th", "", heading);
  return whole.add("tbody");
}

Node disclosure(Node parent, std::string_view summary, bool open) {
  const Node details = parent.add("details");
  if (open) details.set("open", "open");
  details.add("summary", "", summary);
  return details;
}

std::string sentence(std::string text) {
  if (!text.empty()) text[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[0])));
  return text;
}

std::string number(const Json::Value& value) {
  if (!value.isNumeric()) return "–";
  if (value.type() != Json::realValue) return value.asString();
  const double x = value.asDouble();
  return std::isfinite(x) ? fmt::format("{:.3g}", x) : (std::isnan(x) ? "NaN" : "∞");
}

}  // namespace lockstep::cli::html
