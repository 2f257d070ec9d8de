name: DeepSpeed releases
on: [push, pull_request]
permissions:
  contents: read
concurrency:
  group: deepspeed-${{ github.ref }}
  cancel-in-progress: true

jobs:
  record:
    name: Two releases fail on their known bugs, and the newest passes
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: ci/setup && cmake --preset default && cmake --build --preset default --target lockstep
      - run: ci/deepspeed-releases
