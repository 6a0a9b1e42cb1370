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
      - from-a-deque.md
      - sb3.md
      - agilerl.md
      - ding.md
      - torchrl.md
  - Put steps in:
      - gymnasium.md
      - agents.md
      - datasets.md
      - robots.md
      - demonstrations.md
      - images.md
      - varying-sizes.md
  - Draw batches:
      - samplers.md
      - selections.md
      - recipes.md
      - offsets.md
      - sequences.md
      - episodes.md
      - world-models.md
      - hindsight.md
      - language-models.md
      - jax.md
  - Keep them:
      - checkpoints.md
      - archive.md
      - command-line.md
  - Scale up:
      - scaling.md
      - ray.md
      - devices.md
      - lockstep.md
  - Look up:
      - api.md
      - combinations.md
      - performance.md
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
