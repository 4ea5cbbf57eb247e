site_name: lowbit
theme:
  name: readthedocs
  highlightjs: false # it would come from another site; Pygments colours the code instead

strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Guides:
      - index.md
      - fit.md
      - recipes.md
      - small-state.md
      - int8-weights.md
      - optimizers.md
      - frameworks.md
      - checkpoints.md
      - distributed.md
      - inspecting.md
      - state.md
      - extending.md
  - Reference:
      - options.md
      - commands.md
      - api.md
      - formats.md
      - platforms.md
      - gpu.md
      - architecture.md
      - release-notes.md
  - Measurements:
      - speed.md
      - accuracy.md
      - training.md

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
