# Runs an entrant's model in containers, and lists it as verified. docs/hosting.md has the steps.
# It runs a stranger's code, so it starts only by hand, on the commit that the operator has read.
# The harness comes from this branch, and the job that runs the model holds no secret.
name: Verify

on:
  workflow_dispatch:
    inputs:
      commit:
        description: The pull request's commit that you have read, as all 40 characters
        required: true
      file:
        description: Its entry file, like entries/my-model.toml
        required: true
      data:
        description: The Hub id of the task's dataset
        required: true
      bucket:
        description: The leaderboard's bucket, like OWNER/wormbench-leaderboard
        required: true

permissions:
  contents: read

env:
  COMMIT: ${{ inputs.commit }}
  FILE: ${{ inputs.file }}
  DATA: ${{ inputs.data }}
  BUCKET: ${{ inputs.bucket }}

jobs:
  run:
    runs-on: ubuntu-latest
    steps:
      - name: Refuse a branch, which could move after it was read
        run: |
          [[ "$COMMIT" =~ ^[0-9a-f]{40}$ && "$FILE" =~ ^entries/[A-Za-z0-9_-]+\.toml$ ]]
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: wormbench image
      - uses: actions/checkout@v4
        with:
          ref: ${{ inputs.commit }}
          path: entrant
          sparse-checkout: entries
          persist-credentials: false
      - name: Verify
        run: |
          test -z "$(find entrant/entries -type l)"
          wormbench board verify "entrant/$FILE" --data "$DATA" --store verified
      - uses: actions/upload-artifact@v4
        with:
          name: verified
          path: verified/*.json

  list:
    needs: run
    runs-on: ubuntu-latest
    environment: leaderboard
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - uses: actions/download-artifact@v4
        with:
          name: verified
          path: verified
      - name: List it, unless its name is taken
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          hf buckets sync "hf://buckets/$BUCKET" store
          for entry in verified/*.json; do
            if [ -e "store/${entry##*/}" ]; then
              echo "The name is taken: $(grep --max-count 1 '"name"' "$entry")"
              exit 1
            fi
          done
          hf buckets sync verified "hf://buckets/$BUCKET" --ignore-existing
