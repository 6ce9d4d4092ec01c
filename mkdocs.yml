site_name: spectral_lens
site_description: Spectral diagnostics of transformer attention, each beside its control for length
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
extra_css: [notebook.css]
nav:
  - Quick start: index.md
  - Concepts: concepts.md
  - Tutorial: tutorial.ipynb
  - Guides:
      - Measure your texts: guides/measuring.md
      - Use your own model: guides/own-model.md
      - Explain a number: guides/explaining.md
      - Test for a signature: guides/evaluating.md
      - Trace a signature: guides/tracing.md
      - Find a circuit: guides/circuits.md
      - Classify heads and filter frequencies: guides/heads.md
      - Ablate heads: guides/ablation.md
      - Pick the best solution: guides/ranking.md
      - Verify solutions: guides/verifying.md
      - Monitor a text as it is written: guides/monitoring.md
      - Label proofs with Lean: guides/lean.md
      - Run long texts and clusters: guides/scale.md
  - Reference:
      - Definitions: definitions.md
      - Statistics: statistics.md
      - Input: input.md
      - Final answers: answers.md
      - Commands: commands.md
      - Stored formats: formats.md
      - Python API: api.md
  - Results:
      - The paper's claims: claims.md
      - Verifier results: verifier-results.md
      - The gsm8k ranker: gsm8k-ranker.md
      - The math ranker: math-ranker.md
      - Speed: speed.md
      - Running the experiments: experiments.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      include_source: true
      ignore_h1_titles: true
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            members_order: source
            heading_level: 3
validation:
  anchors: warn
