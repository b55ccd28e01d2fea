# ci/site builds this into build/site. ci/site_pages.py adds the pages that are not in docs/.
site_name: Roundel
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [ci/site_pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /source/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]
extra_javascript: [site.js]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # As on GitHub, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      # A name such as hvd.init stays one word, and matches the tag of its entry in the reference.
      separator: '[\s\-,:()]+|(?<!hvd)\.'
      # With the default of 1000, a heading that has one word of a flag such as --min-np would
      # outrank the text that has the whole flag.
      fields: { title: { boost: 3 }, tags: { boost: 10 } }
  - mkdocstrings:
      handlers:
        python:
          paths: [plugins/python]
          options:
            docstring_section_style: list
            heading_level: 1
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Roundel: index.md
      - tutorial.md
      - from-horovod.md
      - from-mirrored-strategy.md
      - frameworks.md
  - Train:
      - PyTorch: [training.md, pytorch.md]
      - Other frameworks: [keras.md, tensorflow.md, jax.md, cpp.md]
      - In every framework: [guard.md, collectives.md, elastic.md, gpu.md]
      - Embedding tables: [embeddings.md, checkpoints.md, serving.md]
  - Run: [running.md, roundelrun.md, other-launchers.md, diagnosing.md]
  - Speed: [performance.md, performance-hosts.md, roundel-bench.md]
  - Reference:
      - Python:
          - reference/roundel.torch.md
          - reference/roundel.torch.elastic.md
          - reference/roundel.torch.sparse.md
          - reference/roundel.tensorflow.md
          - reference/roundel.tensorflow.elastic.md
          - reference/roundel.tensorflow.sparse.md
          - reference/roundel.keras.md
          - reference/roundel.keras.callbacks.md
          - reference/roundel.keras.elastic.md
          - reference/roundel.keras.layers.md
          - reference/roundel.jax.md
          - reference/roundel.sparse.md
          - reference/roundel.common.exceptions.md
          - reference/roundel.md
      - C++:
          - reference/roundel.hpp.md
          - reference/engine.hpp.md
          - reference/tensor.hpp.md
          - reference/options.hpp.md
          - reference/error.hpp.md
          - reference/stats.hpp.md
          - reference/sparse/context.hpp.md
          - reference/sparse/table.hpp.md
          - reference/sparse/lookup.hpp.md
          - reference/sparse/checkpoint.hpp.md
      - C: [reference/roundel.h.md, reference/backend.h.md]
  - Project: [CHANGELOG.md, promises.md, CONTRIBUTING.md, development.md, architecture.md, backends.md]
