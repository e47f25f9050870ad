site_name: lit_rlhf
use_directory_urls: false  # so that site/index.html opens without a server
theme:
  name: readthedocs
  navigation_depth: 2
markdown_extensions: ["l2m4m:LaTeX2MathMLExtension"]  # formulas as MathML, which needs no script
extra_css: [tables.css]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
exclude_docs: "*.py"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/api/docstrings.py]
            filters: ["!^_", "!^(on_|setup$|teardown$|state_dict$|load_state_dict$)", "^on_sampl"]  # without Lightning's hooks
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Tutorials:
      - tutorials/maths.md
      - tutorials/code.md
      - tutorials/own-reward.md
      - tutorials/reward-hack.md
      - tutorials/agent.md
      - tutorials/own-agent.md
      - tutorials/self-play.md
      - tutorials/judge.md
      - tutorials/images.md
      - tutorials/many-gpus.md
  - Training:
      - rounds.md
      - hyperparameters.md
      - selection.md
      - defaults.md
      - algorithms.md
      - pipeline.md
      - preferences.md
      - distillation.md
      - recipes.md
      - from-trl.md
  - Inputs:
      - models.md
      - data.md
      - images.md
      - rewards.md
      - judges.md
      - code.md
      - episodes.md
      - agents.md
      - agent-apis.md
  - Running:
      - metrics.md
      - history.md
      - checkpoints.md
      - security.md
      - sandbox.md
      - export.md
      - memory.md
      - scaling.md
      - gpu.md
      - gpu-check.md
      - vllm.md
  - Help:
      - troubleshooting.md
      - glossary.md
  - Measurements:
      - results.md
      - performance.md
  - Building on it:
      - embedding.md
      - extending.md
      - fast-path.md
      - architecture.md
  - API:
      - api/modules.md
      - api/data.md
      - api/rewards.md
      - api/environments.md
      - api/callbacks.md
      - api/extending.md
      - api/tasks.md
