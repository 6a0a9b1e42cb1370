# After `pre-commit install`, each commit runs the same linters as CI, in the same versions.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make --silent lint
        language: system
        pass_filenames: false
        files: \.(py|pyi|cpp|hpp|toml)$
