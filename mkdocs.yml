site_name: relive
site_description: Fast, exact experience replay for reinforcement learning
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Get started:
      - installing.md
      - tutorial.md
      - concepts.md
  - Switch to it:
      - single-file.md
      - sb3.md
      - frameworks.md
  - Put steps in:
      - gymnasium.md
      - agents.md
      - datasets.md
      - observations.md
  - Choose what is drawn:
      - samplers.md
      - selections.md
      - recipes.md
  - Train:
      - sequences.md
      - offsets.md
      - goals.md
      - world-models.md
      - robots.md
      - language-models.md
  - Run at scale:
      - checkpoints.md
      - scaling.md
      - ray.md
      - lockstep.md
  - Results:
      - performance.md
      - learning.md
  - Reference:
      - api.md
      - combinations.md
      - reference/steps.md
      - reference/views.md
      - reference/sources.md
      - reference/recording.md
      - reference/storage.md
      - reference/datasets.md
      - reference/dataset-checks.md
      - reference/checkpoints.md
      - reference/processes.md
      - reference/ray.md
      - reference/lockstep.md
      - reference/sb3.md
      - reference/agilerl.md
      - reference/ding.md
      - reference/command-line.md
      - formats.md
      - architecture.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
            show_bases: false
            show_root_heading: true
            show_source: false
