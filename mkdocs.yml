# `make docs` copies the pages into build/pages with their places in the repository, so that links work in both.
site_name: equishard
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/docstrings.py]
            docstring_options: {warnings: false}
            docstring_section_style: list
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
nav:
  - README.md
  - Tutorials: [docs/fine-tune.md, docs/own-model.md, docs/new-technique.md]
  - Guides:
      - Plans: [docs/concepts.md, docs/choosing.md, docs/troubleshooting.md]
      - Scripts:
          [docs/trainers.md, docs/deepspeed.md, docs/batches.md, docs/idioms.md, docs/optimizers.md, docs/checkpoints.md]
      - Techniques: [docs/models.md, docs/long-context.md, docs/pipelines.md, docs/experts.md, docs/quantized.md]
      - Checking: [docs/equivalence.md, docs/jax.md, docs/interop.md, docs/simulated-gpu.md]
  - Reference:
      - API: [docs/api/plan.md, docs/api/torch.md, docs/api/jax.md, docs/api/integrations.md, docs/api/research.md]
      - docs/train.md
      - docs/data.md
      - docs/planning.md
      - docs/families.md
      - docs/kernels.md
      - docs/checkpoint-format.md
      - docs/performance.md
      - papers/README.md
  - The project: [docs/architecture.md, CONTRIBUTING.md, CHANGELOG.md]
