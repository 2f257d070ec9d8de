name: Nightly fuzz
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  sim:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: ci/setup && cmake --preset default && cmake --build --preset default --target lockstep
      - run: build/lockstep fuzz --seconds 1800 --seed ${{ github.run_number }} --junit fuzz.xml
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results-sim
          path: |
            fuzz.xml
            fuzz-failures
  subjects:
    name: ${{ matrix.bench }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        bench: [long deepspeed, long fsdp2, long ddp, rediscover, upgrade]
    steps:
      - uses: actions/checkout@v4
      - run: ci/setup && cmake --preset default && cmake --build --preset default --target lockstep
      - run: ci/python-env .venv-subjects -r ci/python-requirements.txt setuptools wheel
      # DeepSpeed 0.18 does not import under later releases of PyTorch.
      - if: ${{ !startsWith(matrix.bench, 'long') }}
        run: ci/python-env .venv-subjects torch==2.13.0
      - run: |
          export PATH=$PWD/.venv-subjects/bin:$PATH PYTHONPATH=$PWD/python DS_ACCELERATOR=cpu
          python bench/subjects.py ${{ matrix.bench }} --seed ${{ github.run_number }} --threads 2
      - if: matrix.bench == 'long deepspeed'
        run: |
          export PATH=$PWD/.venv-subjects/bin:$PATH
          python examples/findings/confirm.py && python examples/findings/fused_sgd.py
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ matrix.bench }}
          path: fuzz-failures
  cuda:
    uses: ./.github/workflows/gate.yml
    with:
      runner: gpu-x4
      arguments: --only fuzz --fuzz-seconds 900 --seed ${{ github.run_number }}
