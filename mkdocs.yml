site_name: prunelab
site_description: Make a trained PyTorch model smaller and faster, and measure what that cost.
site_dir: build/site
# The pages then also work when opened from disk.
use_directory_urls: false

theme:
  name: readthedocs
  # highlight.js would come from another host, so Pygments colours the code instead.
  highlightjs: false
  navigation_depth: 3
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc:
      # The same anchors as GitHub's.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # The source is read, and only the keywords are imported, so the build does not need torch.
            allow_inspection: false
            extensions: [tools/api_page.py]
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_root_full_path: true
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 80
            members_order: source
            inherited_members: true
            filters: ["!^_"]
            merge_init_into_class: true

nav:
  - Home: index.md
  - Guides:
      - Your own images: guides/photos.md
      - A text model: guides/text.md
      - A language model: guides/llama-cpp.md
      - A YOLO: guides/yolo.md
      - A model of your own: guides/own-model.md
      - Without prunelab: guides/without-prunelab.md
      - From captures to C: guides/packets.md
      - A phone: guides/phone.md
      - A Raspberry Pi: guides/raspberry-pi.md
      - A microcontroller: guides/microcontroller.md
      - Comparing methods: guides/compare.md
  - Pruning:
      - Usage: usage.md
      - Data: data.md
      - Tasks: tasks.md
      - Language models: language-models.md
      - Object detectors: object-detectors.md
      - Intrusion detectors: detectors.md
      - Speed: speed.md
      - auto: auto.md
      - Frontier: frontier.md
      - Methods: methods.md
      - GPUs and trainers: trainers.md
      - Robustness: robustness.md
  - Shipping:
      - Export and latency: export.md
      - Runtimes: runtimes.md
  - Studies:
      - Studies and reports: studies.md
      - "Recipe: consensus": recipes/consensus.md
      - "Recipe: percentile": recipes/percentile.md
      - "Recipe: intrusion": recipes/intrusion.md
  - Reference:
      - API reference: api.md
      - Glossary: glossary.md
      - What can be cut: structure.md
      - Artifact: artifact.md
      - Limits on files: limits.md
      - Measurements: measurements.md
      - Development: development.md
