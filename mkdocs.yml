site_name: quantkit
site_dir: build/site
# The pages also open as plain files. Only the search needs a server.
use_directory_urls: false
exclude_docs: /tools/
hooks: [docs/tools/repository_links.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [style.css]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Start: index.md
  - Guides:
      - guides/first-calibration.md
      - guides/own-model.md
      - guides/yolo.md
      - guides/audio.md
      - guides/video.md
      - guides/pytorch.md
      - guides/trained-scales.md
      - guides/pipeline.md
      - guides/ocr.md
      - guides/whisper.md
      - guides/report.md
      - guides/lost-accuracy.md
      - guides/diff.md
      - guides/many-samples.md
      - guides/gate.md
      - guides/board.md
  - Toolchains:
      - guides/rknn.md
      - guides/rv1126.md
      - guides/tflite.md
      - guides/qualcomm.md
      - guides/tensorrt.md
      - guides/openvino.md
      - guides/ncnn.md
      - guides/paddle.md
      - guides/onnxruntime.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/targets.md
      - reference/samples.md
      - reference/audio.md
      - reference/tasks.md
      - reference/decision.md
      - reference/report.md
      - reference/run-folder.md
      - reference/deploy.md
      - reference/json.md
      - reference/limits.md
      - reference/glossary.md
  - Background:
      - method.md
      - benchmarks.md
      - architecture.md
