# For your own repository, as .github/workflows/lockstep.yml. It fails a pull request that makes the trainer
# wrong in a new way, whether by changing its code or by upgrading a framework in requirements.txt.
# Set the repository variable LOCKSTEP_SOURCE to lockstep's git URL, and LOCKSTEP_REF to a fixed commit.
name: Training is right
on: pull_request
permissions:
  contents: read
env:
  # Or `--subject deepspeed --config ds.json`, if all that you own is the config.
  SUBJECT: --subject-cmd "python subject.py"
  LOCKSTEP_SOURCE: ${{ vars.LOCKSTEP_SOURCE }}
  LOCKSTEP_REF: ${{ vars.LOCKSTEP_REF }}

jobs:
  gate:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install lockstep and the libraries that it needs
        run: |
          git clone "$LOCKSTEP_SOURCE" "$RUNNER_TEMP/lockstep"
          git -C "$RUNNER_TEMP/lockstep" checkout "$LOCKSTEP_REF"
          "$RUNNER_TEMP/lockstep/ci/setup"
          pip install "$RUNNER_TEMP/lockstep"
      - name: Make a baseline on the base branch
        # Exit 1 means findings, and those are what a baseline is for.
        run: |
          pip install -r requirements.txt
          lockstep fuzz ${{ env.SUBJECT }} --cases 300 --shrink-seconds 0 --out "$RUNNER_TEMP/old" --json \
            > "$RUNNER_TEMP/baseline.json" || [ $? = 1 ]
      - uses: actions/checkout@v4
      - name: Hold the pull request to it
        run: |
          pip install -r requirements.txt
          lockstep fuzz ${{ env.SUBJECT }} --baseline "$RUNNER_TEMP/baseline.json" --junit lockstep.xml
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: lockstep-findings
          path: |
            lockstep.xml
            fuzz-failures
