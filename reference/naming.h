// How a trainer names its checkpoints and which it keeps, one save at a time. It never reads a name.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace lockstep::reference {

// One {key:format} of a template, with the text in front of it.
struct NameField {
  std::string before;
  std::string key;
  char type = 0;   // d, f, e or g; 0 for no format, which loses no digit.
  int digits = 0;  // The width of d, padded with zeros; otherwise the precision.
};

struct Naming {
  std::vector<NameField> fields;
  std::string tail;
};

using NamedValues = std::map<std::string, long double>;  // A long double holds any int64_t or double.

// "{epoch:02d}-{loss:.2f}"
std::string template_text(const Naming& naming);
// "epoch=03-loss=0.25". Every field has a format.
std::string name_of(const Naming& naming, const NamedValues& values);
// What a name still says of each value: it is rounded to its format.
NamedValues as_written(const Naming& naming, const NamedValues& values);

// The k best, as a running job keeps them. Saves are numbered from 0.
class TopK {
 public:
  // A negative k keeps all.
  TopK(bool maximise, int k) : maximise_(maximise), k_(k) {}

  void offer(long double score);
  // Best first.
  const std::vector<size_t>& ranking() const { return ranking_; }

 private:
  bool maximise_;
  int k_;
  std::vector<long double> scores_;
  std::vector<size_t> ranking_;
};

// What a prune to k leaves of a finished series of saves: the k best, and all that nothing beats.
std::set<size_t> left_by_prune(const std::vector<long double>& scores, bool maximise, int k);

}  // namespace lockstep::reference
