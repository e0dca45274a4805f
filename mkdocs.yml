site_name: gradweld
site_description: The update step of PyTorch training, as one line or one recipe
# So that the pages also open from a folder. Only the search needs a server.
use_directory_urls: false
hooks: [docs/hooks.py]
extra_css: [wide.css]
exclude_docs: |
  hooks.py
  __pycache__

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      primary: blue grey
      scheme: slate

plugins:
  - search:
      # Splits `gw.clip_norm` at its dot, so that `clip_norm` finds it.
      separator: '[\s\-.,:()`]+'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/pretrain.md
      - guides/finetune.md
      - guides/trainers.md
      - guides/drop-ins.md
      - guides/rules.md
      - guides/recipes.md
      - guides/config.md
      - guides/accumulation.md
      - guides/checkpoints.md
      - guides/monitoring.md
      - guides/troubleshooting.md
      - guides/memory.md
      - guides/gpu.md
      - guides/ranks.md
      - guides/averages.md
      - guides/gradients.md
      - guides/embeddings.md
      - guides/sparse.md
      - guides/transforms.md
  - Reference:
      - Overview: reference/index.md
      - Names:
          - reference/api/optimizer.md
          - reference/api/presets.md
          - reference/api/rules.md
          - reference/api/transforms.md
          - reference/api/selectors.md
          - reference/api/schedules.md
          - reference/api/tools.md
          - reference/api/optim.md
          - reference/api/integrations.md
          - reference/api/decorators.md
          - reference/api/ops.md
          - reference/api/compat.md
      - In detail:
          - Presets: reference/presets.md
          - Steps: reference/steps.md
          - Memory: reference/memory.md
          - Checkpoints: reference/checkpoints.md
          - Averages: reference/averages.md
          - Ranks: reference/ranks.md
          - GPUs: reference/gpu.md
          - Trainers: reference/trainers.md
          - Drop-ins: reference/drop-ins.md
          - Diagnosis: reference/diagnosis.md
          - Config files: reference/config.md
          - Transforms: reference/transforms.md
          - Porting: reference/porting.md
      - glossary.md
  - Figures:
      - figures/race.md
      - figures/speed.md
      - figures/precision.md
      - figures/ranks.md
      - figures/small-studies.md
  - Project:
      - contributing.md
      - architecture.md
      - changelog.md
