// Token files for tests of the command line.
#pragma once

#include <fmt/core.h>

#include <string>

namespace lockstep::testing {

// A .npy file of `rows` samples, with one byte a token.
inline std::string npy_of(const std::string& tokens, size_t rows) {
  const std::string header = fmt::format("{{'descr': '|u1', 'fortran_order': False, 'shape': ({}, {}), }}\n",
                                         rows, tokens.size() / rows);
  return std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(header.size()) + '\0' + header + tokens;
}

}  // namespace lockstep::testing
