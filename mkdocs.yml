site_name: wormbench
site_description: Does the C. elegans wiring diagram help predict brain activity?
strict: true
hooks: [docs/hooks.py]
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - docs/tutorial.md
  - docs/install.md
  - For modellers:
      - docs/data.md
      - docs/models.md
      - docs/isolation.md
      - docs/experiments.md
      - docs/scoring.md
      - metric/masked_r2/README.md
      - docs/tables.md
      - docs/baselines.md
      - docs/results.md
      - docs/infer.md
      - docs/classify.md
      - docs/classify-results.md
      - docs/rollout.md
      - docs/api.md
      - docs/protocol.md
  - For labs:
      - docs/findings/README.md
      - docs/own-data.md
      - docs/questions.md
      - docs/graphs.md
      - docs/study.md
  - For operators:
      - docs/hosting.md
      - docs/running.md
      - docs/speed.md
      - docs/limits.md
  - For contributors:
      - docs/architecture.md
      - docs/adding-a-task.md
  - CHANGELOG.md
