# The checks of `make lint`, from the project's own environment, so that both use the same versions.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, files: ^common/, pass_filenames: false}
      - {id: imports, name: import-linter, entry: .venv/bin/lint-imports, language: system, files: ^common/, pass_filenames: false}
