site_name: workbench
strict: true
use_directory_urls: false
theme: readthedocs
extra_css: [site.css]
hooks: [docs/site_hooks.py]
exclude_docs: "*.py"
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [tables, fenced_code, {toc: {permalink: true}}]
nav:
  - Start: index.md
  - How to:
      - own-concept.md
      - models.md
      - data.md
      - locating.md
      - detecting.md
      - truthfulness.md
      - notebooks.md
      - figures.md
      - shipping.md
      - scale.md
      - adding-a-method.md
  - Methods:
      - methods.md
      - cones.md
      - learned-shift.md
      - imitate.md
      - statistics.md
      - passes.md
  - Reference:
      - api.md
      - reference.md
  - Findings:
      - findings/iti.md
      - findings/nl-iti.md
      - findings/learned-shift.md
      - findings/imitate.md
      - findings/cones.md
      - findings/detectors.md
      - findings/locating.md
      - findings/judge.md
      - findings/concepts.md
      - findings/speed.md
  - Course:
      - teaching.md
  - Changelog: changelog.md
