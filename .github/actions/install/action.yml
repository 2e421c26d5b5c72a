name: Install wormbench
description: Install the checkout with its tested dependencies

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - run: pip install --constraint constraints.txt ".[docker]"
      shell: bash
