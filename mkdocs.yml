# The manual as a site: `make site` builds it, and `mkdocs serve` shows it as you edit.
site_name: Reflectory
site_dir: .site
dev_addr: 127.0.0.1:8000
use_directory_urls: false  # so that the built pages also open from disk
hooks: [tools/site_hooks.py]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would come from another host; Pygments colours the code instead

extra_css: [site.css]

markdown_extensions:
  - codehilite: {guess_lang: false, noclasses: true}
  - toc: {permalink: "#"}

nav:
  - Start here: index.md
  - Tutorials:
      - tutorials/python.md
      - tutorials/weak-to-strong.md
      - tutorials/own-data.md
  - How-to guides:
      - how-to/first-recipe.md
      - how-to/own-method.md
      - how-to/agents.md
      - how-to/chat.md
      - how-to/images.md
      - how-to/routing.md
      - how-to/json.md
      - how-to/code.md
      - how-to/pairs.md
      - how-to/experts.md
      - how-to/strategies.md
      - how-to/audits.md
      - how-to/long-runs.md
      - how-to/reproducing.md
      - how-to/tracking.md
      - how-to/scheduling.md
      - how-to/scale.md
      - how-to/gpu-check.md
      - how-to/papers.md
      - how-to/vllm.md
      - how-to/training-faults.md
  - Reference:
      - reference/from-trl.md
      - reference/glossary.md
      - reference/api.md
      - reference/commands.md
      - reference/params.md
      - Methods:
          - reference/methods.md
          - reference/methods/headline.md
          - reference/methods/baselines.md
          - reference/methods/distillation.md
          - reference/methods/attachments.md
          - reference/methods/agents.md
          - reference/methods/repair.md
          - reference/methods/correction.md
          - reference/methods/judged.md
          - reference/methods/worlds.md
          - reference/methods/vision.md
          - reference/methods/decoding.md
          - reference/methods/strategies.md
          - reference/methods/instructions.md
      - reference/metrics.md
      - reference/data.md
      - reference/grading.md
      - reference/judges.md
      - reference/rewards.md
      - reference/models.md
      - reference/formats.md
  - Explanation:
      - explanation/one-step.md
      - explanation/architecture.md
      - explanation/evaluation.md
      - explanation/rivals.md
      - explanation/probes.md
      - explanation/cost.md
      - explanation/curation.md
      - explanation/results.md
      - explanation/lab.md
      - explanation/lab-results.md
      - explanation/tuning.md
      - explanation/performance.md
