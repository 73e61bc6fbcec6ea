site_name: precision-harness
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [docs/site_pages.py]
extra_css: [site.css]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - How-to:
      - triton.md
      - attention.md
      - add-a-case.md
      - existing-tests.md
      - ci.md
      - failed.md
      - inconclusive.md
      - audit.md
      - libraries.md
      - large-samples.md
      - optimizers.md
      - hunting.md
      - scanning.md
      - compare.md
      - opinfo.md
  - Reference:
      - cases.md
      - running.md
      - python.md
      - reports.md
      - backends.md
      - devices.md
      - between-calls.md
      - memory.md
      - dropout.md
      - formats.md
      - training.md
      - stored-formats.md
      - glossary.md
      - CHANGELOG.md
  - Explanation:
      - error-model.md
      - fused-kernels.md
      - measurements.md
      - findings.md
      - field-reports.md
      - architecture.md
  - CONTRIBUTING.md
