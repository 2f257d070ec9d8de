// ASCII text, as the names of checkpoints use it.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

namespace lockstep::checkpoint {

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
inline bool is_letter(char c) { return is_upper(c) || (c >= 'a' && c <= 'z'); }
inline bool is_alphanumeric(char c) { return is_letter(c) || is_digit(c); }

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// 0 outside the text, so `position - 1` is safe too.
inline char at(std::string_view text, size_t position) {
  return position < text.size() ? text[position] : '\0';
}

inline bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

// The longest start of `text` whose characters all pass `test`.
template <typename Test>
std::string_view leading(std::string_view text, Test test) {
  return text.substr(0, std::find_if_not(text.begin(), text.end(), test) - text.begin());
}

template <typename Test>
std::string_view trailing(std::string_view text, Test test) {
  return text.substr(text.rend() - std::find_if_not(text.rbegin(), text.rend(), test));
}

// Removes `prefix` if `text` has it.
inline bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

inline bool consume_end(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

}  // namespace lockstep::checkpoint
