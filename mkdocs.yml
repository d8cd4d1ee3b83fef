site_name: tfrl
site_description: Reinforcement learning for agents that must remember
site_dir: .build/site
use_directory_urls: false
hooks: [tools/mkdocs_hooks.py]

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            heading_level: 3
            members: false
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Getting started:
      - quick-start.md
      - I have a simulator: tutorial.md
      - I have only logs: tutorial-logs.md
      - I have a policy to run: tutorial-production.md
      - choosing.md
      - from-stable-baselines3.md
      - from-d3rlpy.md
      - migrating-from-rllib.md
  - With a simulator:
      - environments.md
      - models.md
      - training.md
      - long-memory.md
      - pictures.md
      - limits-and-goals.md
      - several-agents.md
      - experiments.md
      - monitoring.md
      - long-runs.md
      - scaling.md
  - With logs:
      - offline-data.md
      - evidence.md
  - With a policy:
      - serving.md
      - production.md
  - Reference:
      - api.md
      - settings.md
      - reference.md
      - Environments: reference-environments.md
      - Data files: reference-data.md
      - Exports and servers: reference-serving.md
      - RLlib's names: reference-rllib.md
      - RLlib's keys: rllib-keys.md
      - formats.md
  - Benchmarks:
      - Learning and speed: benchmarks.md
      - Offline data: benchmarks-offline.md
      - Serving: benchmarks-serving.md
      - Reliability: benchmarks-reliability.md
  - Project:
      - architecture.md
      - contributing.md
      - changelog.md
