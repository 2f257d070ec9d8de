// Builds a page as a tree. Text gets into it only through Node, and so is never taken for markup.
#pragma once

#include <json/value.h>

#include <initializer_list>
#include <pugixml.hpp>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::cli::html {

class Node {
 public:
  using Numbers = std::initializer_list<std::pair<const char*, double>>;

  explicit Node(pugi::xml_node node) : node_(node) {}

  // These three return the new child.
  Node add(const char* tag, std::string_view classes = {}) const;
  Node add(const char* tag, std::string_view classes, std::string_view text) const;
  Node shape(const char* tag, std::string_view classes, Numbers attributes) const;

  // These two return the node itself. Line breaks in the text stay.
  Node text(std::string_view text) const;
  Node set(const char* attribute, std::string_view value) const;

 private:
  pugi::xml_node node_;
};

class Document {
 public:
  explicit Document(std::string_view title);

  Node body() const { return body_; }
  // Well-formed XML as well as HTML. It loads nothing, and runs nothing.
  std::string to_text() const;

 private:
  pugi::xml_document head_;
  pugi::xml_document tree_;
  Node body_;
};

// A titled card, with a line that says how to read it.
Node section(Node parent, std::string_view title, std::string_view caption = {});
// A table under these headings. Returns its body.
Node table(Node parent, std::initializer_list<std::string_view> headings);
Node disclosure(Node parent, std::string_view summary, bool open = false);

// To three digits; a dash for null.
std::string number(const Json::Value& value);

// With a capital first letter.
std::string sentence(std::string text);

extern const char* const kStyle;

}  // namespace lockstep::cli::html
