# The site that scripts/docs builds. Paths start from build/docs, where it gathers the pages.
site_name: mploader
docs_dir: pages
use_directory_urls: false # so that it can be read from a folder, with no server
extra_css: [site.css]

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Which way in: choosing.md
      - Performance: performance.md
  - Guides:
      - An existing torch script: torch.md
      - Lightning, Accelerate and Trainer: frameworks.md
      - Image classification: images.md
      - Detection and many views: detection.md
      - Language models: language-models.md
      - Recommenders: recommenders.md
      - Video and speech: video-and-speech.md
      - Object storage: remote.md
      - Moving from MindSpore: mindspore.md
  - Topics:
      - Pipelines: pipelines.md
      - Sources: sources.md
      - Image transforms: vision.md
      - Text and tables: text.md
      - Nulls and nesting: nested.md
      - Record files: records.md
      - Many GPUs and machines: distributed.md
      - Profiling: profiling.md
      - Bad samples: bad-samples.md
  - Reference:
      - Contents and terms: reference/index.md
      - DataLoader: reference/loader.md
      - Dataset: reference/dataset.md
      - Iterators: reference/iterators.md
      - Samplers: reference/samplers.md
      - Image sources: reference/image-sources.md
      - Text and table sources: reference/table-sources.md
      - Record and token sources: reference/record-sources.md
      - Python sources: reference/python-sources.md
      - Other names: reference/other.md
      - mploader.transforms: reference/transforms.md
      - mploader.vision: reference/vision.md
      - mploader.text: reference/text.md
      - mploader.audio and video: reference/audio-and-video.md
      - mploader.config: reference/config.md
      - Command line and profiler: reference/command-line.md
      - Faults: faults.md
      - Limits and errors: limits.md
  - Project:
      - Contributing: CONTRIBUTING.md
      - Architecture: architecture.md
      - Changelog: CHANGELOG.md

theme:
  font: false # nothing is fetched from another server
  features: [content.code.copy, navigation.footer, navigation.tabs, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            extensions: [../../scripts/build_docs.py:Docstrings]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: # all but the methods that only mploader's own code calls
              - "!^_"
              - "!^(arguments|chain|choose|elaborate|explain|find|from_path|of|select|targets|windows)$"
              - "!^(bookmark|is_users|next_batch|only_reorders|picks_at_random)$"
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
