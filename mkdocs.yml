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
      - circuits.md
      - detecting.md
      - quiz.md
      - truthfulness.md
      - notebooks.md
      - figures.md
      - gallery.md
      - shipping.md
      - scale.md
      - adding-a-method.md
  - Methods:
      - methods.md
      - cones.md
      - dimensions.md
      - learned-shift.md
      - imitate.md
      - abstention.md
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
      - findings/abstention.md
      - findings/cones.md
      - findings/dimensions.md
      - findings/detectors.md
      - findings/locating.md
      - findings/circuits.md
      - findings/truth-circuit.md
      - findings/judge.md
      - findings/concepts.md
      - findings/speed.md
  - Course:
      - teaching.md
  - Changelog: changelog.md
