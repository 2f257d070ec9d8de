// Trains, and writes a trace into the folder that its argument names.
#include <iostream>

#include "common/trace.h"
#include "engine.h"

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::invalid_argument("usage: record NEW_FOLDER");
    const Recording recording = train(/*sums_ranks=*/false);
    const lockstep::TraceWriter writer(argv[1]);
    for (int step = 0; step <= recording.header.steps; ++step)
      writer.write_step(step, recording.header.world_size, recording.steps[step]);
    writer.write_header(recording.header);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
