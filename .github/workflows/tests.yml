name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.14"]
    env:
      # Any other skip fails. The files that ../shared holds are not published.
      WORMBENCH_TEST_STRICT: "1"
      WORMBENCH_TEST_ALLOWED_SKIPS: the real recordings are not in|it holds Python 3.11 bytecode
      WORMBENCH_TEST_BASE_IMAGE: python:${{ matrix.python }}-slim
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make lint
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: --channel conda-forge actionlint apptainer
      - name: Install what the tests need
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          docker pull "$WORMBENCH_TEST_BASE_IMAGE"
          .venv/bin/pip download --constraint constraints.txt --dest "$RUNNER_TEMP/wheels" \
            cloudpickle lazy-loader numba numpy optuna safetensors scikit-learn torch torch-geometric
          .venv/bin/wormbench data build --from mirror
      - run: PATH="$PATH:$MAMBA_ROOT_PREFIX/envs/tools/bin" make test
        env:
          WORMBENCH_TEST_WHEELS: ${{ runner.temp }}/wheels
      - run: make test-newest
      - if: matrix.python == '3.11'
        run: make test-oldest

  # The set-up lines of docs/install.md, and the tests that need nothing of Linux.
  portable:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m venv .venv
      - run: echo "$GITHUB_WORKSPACE/.venv/${{ runner.os == 'Windows' && 'Scripts' || 'bin' }}" >>"$GITHUB_PATH"
        shell: bash
      - run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - run: >-
          python -m pytest tests/runner/test_platforms.py tests/test_demo.py tests/test_official.py
          tests/tasks/forecast/test_scoring.py tests/test_stored.py tests/tasks/forecast/test_step.py tests/baselines/test_classifiers.py
          tests/runner/test_gpu_sharing.py
