# Trains a baseline in containers, one fold and graph per GPU runner, and merges the folds.
# Runners need the label `gpu`, Docker, and the NVIDIA Container Toolkit. Give each runner on a
# shared machine its own CUDA_VISIBLE_DEVICES.
name: Baselines

on:
  workflow_dispatch:
    inputs:
      model:
        description: A registered model that uses a graph
        default: gnn
      source:
        description: Where to build the data from
        type: choice
        options: [mirror, dandi]
        default: mirror
      torch:
        description: PyTorch's build. V100s need cu126
        default: cu130

permissions:
  contents: read

env:
  MODEL: ${{ inputs.model }}
  SOURCE: ${{ inputs.source }}
  DEVICE: cuda
  IMAGE: wormbench-baselines:cuda
  IMAGE_OPTIONS: --torch ${{ inputs.torch }}

jobs:
  # The data and the image are built once: folds merge only if they share both.
  prepare:
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/install
      - run: wormbench data build --from "$SOURCE" --out inputs/wormbench
      - run: |
          read -ra options <<<"$IMAGE_OPTIONS"
          wormbench image "${options[@]}"
          docker image inspect --format '{{.Id}}' "$IMAGE" >inputs/image-id
          docker save --output image.tar "$IMAGE"
      - uses: actions/upload-artifact@v4
        with:
          name: image
          path: image.tar
          retention-days: 1
      - uses: actions/upload-artifact@v4
        with:
          name: inputs
          path: inputs
          retention-days: 1

  train:
    needs: prepare
    runs-on: [self-hosted, gpu]
    strategy:
      fail-fast: false
      matrix:
        fold: [0, 1, 2, 3, 4]
        graph: [connectome, none, "shuffled:0", "shuffled:1", "shuffled:2", nearest, complete]
    env:
      FOLD: ${{ matrix.fold }}
      GRAPH: ${{ matrix.graph }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/install
      - uses: actions/download-artifact@v4
        with:
          name: inputs
          path: inputs
      # The image is gigabytes, so each machine fetches it only for its first fold.
      - id: image
        run: docker image inspect "$(cat inputs/image-id)" >/dev/null || echo missing=true >>"$GITHUB_OUTPUT"
      - if: steps.image.outputs.missing
        uses: actions/download-artifact@v4
        with:
          name: image
      - if: steps.image.outputs.missing
        run: docker load --input image.tar
      - run: >-
          wormbench run "$MODEL" --data inputs/wormbench --image "$(cat inputs/image-id)"
          --graph "$GRAPH" --folds "$FOLD" --set "device=$DEVICE"
          --result "folds/$MODEL-${GRAPH/:/-}/$FOLD.json"
      - uses: actions/upload-artifact@v4
        with:
          name: fold-${{ strategy.job-index }}
          path: folds

  merge:
    needs: train
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/install
      - uses: actions/download-artifact@v4
        with:
          pattern: fold-*
          merge-multiple: true
          path: folds
      - run: |
          for run in folds/*; do
            wormbench merge "$run"/*.json --result "results/$(basename "$run").json"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: results
          path: results
