# Build with `python tools/run.py docs`. Any warning fails the build.
site_name: relabel
strict: true
use_directory_urls: false  # So that site/index.html opens from the disk.
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
exclude_docs: |
  BUILD
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub gives to headings.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
hooks: [tools/site_hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
            docstring_section_style: list
            # The second leaves out what only the library calls.
            filters: ['!^_', '!^(best|ends_between|marked)$']
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md  # The README.
      - installing.md
      - tutorial.md
      - choosing.md
      - audit.md
      - results.md
  - Guides:
      - relabeling.md
      - episodes.md
      - observers.md
      - hindsight_buffer.md
      - goal_buffer.md
      - offline.md
      - buffers.md
      - gymnasium.md
      - recording.md
      - training.md
      - policies.md
      - hard_tasks.md
      - binaries.md
      - inspect.md
      - large_jobs.md
      - safety.md
      - extending.md
  - Formats:
      - files.md
      - formats_tf_agents.md
      - formats_arrays.md
      - formats_rlds_minari.md
      - formats_lerobot.md
      - formats_robots.md
  - Beyond relabeling:
      - multitask.md
      - unsafe.md
      - learned.md
      - imitation.md
      - dynamics.md
      - planning.md
  - Reference: []  # tools/site_hooks.py adds a page for each public package.
  - Development:
      - development.md
