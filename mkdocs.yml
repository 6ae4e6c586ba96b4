site_name: napari-congeal
site_description: Align a whole stack of images jointly, with no reference image
use_directory_urls: false  # so that the built site also opens from disk
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false, returns_named_value: false, returns_multiple_items: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_source: false
nav:
  - Start: index.md
  - Tutorials:
      - Correct drift in a time-lapse: drift.md
      - Align specimens and model them: specimens.md
      - Choose λ and read the layers: lambda.md
      - Script napari: scripting.md
      - Align point sets: points.md
      - Command line and image files: command-line.md
      - Large data: large-data.md
      - Coming from StackReg: from-stackreg.md
  - Reference:
      - API: api.md
      - Formats and conventions: formats.md
      - The method: method.md
      - The paper's experiments: paper.md
      - Benchmarks: benchmarks.md
      - Design: design.md
