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
  - Using it:
      - concepts.md
      - gymnasium.md
      - samplers.md
      - sequences.md
      - episodes.md
      - world-models.md
      - agents.md
      - jax.md
      - hindsight.md
      - archive.md
      - images.md
      - varying-sizes.md
      - combinations.md
  - Files:
      - checkpoints.md
      - datasets.md
      - command-line.md
  - Scaling:
      - scaling.md
      - ray.md
      - devices.md
      - lockstep.md
  - Switching:
      - sb3.md
      - agilerl.md
      - ding.md
      - from-a-deque.md
  - Reference:
      - api.md
      - performance.md
      - installing.md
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
