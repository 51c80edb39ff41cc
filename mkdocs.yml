site_name: busrun
site_description: The remote control for PyTorch training
site_dir: build/manual
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
theme: {name: readthedocs, highlightjs: false}
markdown_extensions: [tables, attr_list, mkdocs-click, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - Tasks:
      - tasks/preemption.md
      - tasks/spot-instances.md
      - tasks/sharing-a-gpu.md
      - tasks/diverging.md
      - tasks/looking-inside.md
      - tasks/scoring.md
      - tasks/ranks.md
      - tasks/federating.md
  - Reference:
      - installing.md
      - python.md
      - commands.md
      - loop.md
      - adopt.md
      - runs.md
      - state.md
      - checkpoints.md
      - going-back.md
      - verify.md
      - control.md
      - inside.md
      - console.md
      - results.md
      - configs.md
      - classes.md
      - adapters.md
      - scoring.md
      - clusters.md
      - federation.md
      - security.md
      - protocol.md
  - How it works:
      - architecture.md
      - benchmarks.md
