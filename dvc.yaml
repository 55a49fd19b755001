# The graph of every recipe. Each map in params.yaml makes one stage per entry.
#
# A stage depends on small files under .plans/ rather than on whole layers: they hold the hashes
# of just the code, files and models that it uses, and those of its entry's settings that can
# change a result. See docs/explanation/architecture.md.
# `meta.gpus` is how many GPUs the Prefect flow reserves for a stage, unless its `compute` has more.
# `exec` makes DVC the parent of a stage, which can then tell when DVC has died.

# DVC merges these with params.yaml, which may therefore leave them out. If DVC says that it "cannot
# redefine" one, params.yaml has that key with nothing after it: delete that line, or add {} to it.
vars:
  - {teachers: {}, traces: {}, mined: {}, students: {}, audits: {}}

stages:
  inputs:
    cmd: exec sh stages/run.sh inputs
    always_changed: true
    params:
      - params.yaml:  # all of it, so that `dvc status` names the blocks that were edited
    outs: [.plans/inputs]

  curate:
    cmd: exec sh stages/run.sh curate
    deps: [.plans/inputs/code/curate.json, .plans/inputs/files/data.json]
    params: [data]
    outs:
      - data/curated/train.parquet
      - data/curated/validation.parquet
      - data/curated/test
      - data/curated/images
      - data/curated/reserved.parquet
      - data/curated/dropped.parquet
      - data/curated/curation.json
      - records/curate.json

  prepare:
    foreach: ${models}
    do:
      cmd: exec sh stages/run.sh prepare
      deps:
        - .plans/inputs/code/prepare.json
        - .plans/inputs/precision.json
        - .plans/inputs/files/models/${key}.json
        - data/curated/train.parquet
        - .plans/inputs/settings/models/${key}.json
        - .plans/inputs/settings/chat.json
      outs: ["models/start/${key}", "records/prepare/${key}.json"]
      meta: {gpus: 1}

  plan_teachers:
    cmd: exec sh stages/run.sh plan teachers
    deps: [.plans/inputs/code/plan.json, .plans/inputs/wiring/teachers.json, models/start]
    outs: [.plans/teachers]

  teach:
    foreach: ${teachers}
    do:
      cmd: exec sh stages/run.sh teach
      deps:
        - .plans/inputs/code/teach.json
        - .plans/inputs/precision.json
        - .plans/inputs/settings/backend.json
        - .plans/inputs/files/graders/train.json
        - .plans/teachers/${key}.json
        - data/curated/train.parquet
        - data/curated/validation.parquet
        - .plans/inputs/settings/teachers/${key}.json
        - .plans/inputs/settings/chat.json
      outs: ["models/teachers/${key}", "records/teach/${key}.json"]
      meta: {gpus: 1}

  plan_traces:
    cmd: exec sh stages/run.sh plan traces
    deps:
      - .plans/inputs/code/plan.json
      - .plans/inputs/wiring/traces.json
      - data/curated/reserved.parquet
      - models/start
      - models/teachers
    outs: [.plans/traces]

  trace:
    foreach: ${traces}
    do:
      cmd: exec sh stages/run.sh trace
      deps:
        - .plans/inputs/code/trace.json
        - .plans/inputs/precision.json
        - .plans/inputs/settings/backend.json
        - .plans/inputs/files/graders/train.json
        - .plans/inputs/files/traces/${key}.json
        - .plans/traces/${key}.json
        - data/curated/train.parquet
        - .plans/inputs/settings/traces/${key}.json
        - .plans/inputs/settings/chat.json
      outs: ["data/traces/${key}", "records/trace/${key}.json"]
      meta: {gpus: 1}

  plan_mined:
    cmd: exec sh stages/run.sh plan mined
    deps:
      - .plans/inputs/code/plan.json
      - .plans/inputs/wiring/mined.json
      - data/curated/reserved.parquet
      - models/start
      - models/teachers
      - data/traces
    outs: [.plans/mined]

  mine:
    foreach: ${mined}
    do:
      cmd: exec sh stages/run.sh mine
      deps:
        - .plans/inputs/code/mine.json
        - .plans/inputs/precision.json
        - .plans/inputs/files/graders/traced.json
        - .plans/mined/${key}.json
        - .plans/inputs/settings/mined/${key}.json
        - .plans/inputs/settings/chat.json
      outs: ["data/mined/${key}", "records/mine/${key}.json"]
      meta: {gpus: 1}

  plan_students:
    cmd: exec sh stages/run.sh plan students
    deps:
      - .plans/inputs/code/plan.json
      - .plans/inputs/wiring/students.json
      - data/curated/reserved.parquet
      - models/start
      - models/teachers
      - data/traces
      - data/mined
    outs: [.plans/students]

  probe:
    foreach: ${students}
    do:
      cmd: exec sh stages/run.sh probe
      deps:
        - .plans/inputs/code/probe.json
        - .plans/inputs/precision.json
        - .plans/inputs/settings/backend.json
        - .plans/inputs/files/graders/train.json
        - .plans/students/${key}.json
        - data/curated/train.parquet
        - data/curated/validation.parquet
        - .plans/inputs/settings/students/${key}.json
        - .plans/inputs/settings/decoding.json
        - .plans/inputs/settings/chat.json
        - .plans/inputs/settings/probe.json
      outs: ["reports/probes/${key}.json", "records/probe/${key}.json"]
      meta: {gpus: 1}

  distill:
    matrix: {arm: "${students}", seed: "${seeds}"}
    cmd: exec sh stages/run.sh distill
    deps:
      - .plans/inputs/code/distill.json
      - .plans/inputs/precision.json
      - .plans/inputs/settings/backend.json
      - .plans/inputs/files/graders/train.json
      - .plans/students/${key}.json
      - data/curated/train.parquet
      - data/curated/validation.parquet
      - .plans/inputs/settings/students/${item.arm}.json
      - .plans/inputs/settings/chat.json
    outs: ["models/students/${key}", "records/distill/${key}.json"]
    meta: {gpus: 1}

  evaluate_start:
    foreach: ${models}
    do:
      cmd: exec sh stages/run.sh evaluate models/start/${key}
      deps:
        - .plans/inputs/code/evaluate.json
        - .plans/inputs/precision.json
        - .plans/inputs/settings/backend.json
        - .plans/inputs/files/graders/test.json
        - data/curated/test
        - models/start/${key}
        - .plans/inputs/settings/chat.json
        - .plans/inputs/settings/evaluation.json
        - .plans/inputs/rivals/${key}.json
        - data/curated/train.parquet
        - data/curated/validation.parquet
      outs: ["reports/responses/${key}", "records/evaluate_start/${key}.json"]
      meta: {gpus: 1}

  evaluate_teacher:
    foreach: ${teachers}
    do:
      cmd: exec sh stages/run.sh evaluate models/teachers/${key}
      deps:
        - .plans/inputs/code/evaluate.json
        - .plans/inputs/precision.json
        - .plans/inputs/settings/backend.json
        - .plans/inputs/files/graders/test.json
        - data/curated/test
        - models/teachers/${key}
        - .plans/inputs/settings/chat.json
        - .plans/inputs/settings/evaluation.json
        - .plans/inputs/settings/drift.json
        - .plans/inputs/rivals/${key}.json
        - data/curated/train.parquet
        - data/curated/validation.parquet
      outs: ["reports/responses/${key}", "records/evaluate_teacher/${key}.json"]
      meta: {gpus: 1}

  evaluate:
    matrix: {arm: "${students}", seed: "${seeds}"}
    cmd: exec sh stages/run.sh evaluate models/students/${key}
    deps:
      - .plans/inputs/code/evaluate.json
      - .plans/inputs/precision.json
      - .plans/inputs/settings/backend.json
      - .plans/inputs/files/graders/test.json
      - data/curated/test
      - models/students/${key}
      - .plans/inputs/settings/chat.json
      - .plans/inputs/settings/evaluation.json
      - .plans/inputs/settings/drift.json
    outs: ["reports/responses/${key}", "records/evaluate/${key}.json"]
    meta: {gpus: 1}

  plan_audit:
    foreach: ${audits}
    do:
      cmd: exec sh stages/run.sh plan audits/${key}
      deps:
        - .plans/inputs/code/plan.json
        - .plans/inputs/wiring/audits/${key}.json
        - models/start
        - models/teachers
        - models/students
      outs: [".plans/audits/${key}"]

  audit:
    foreach: ${audits}
    do:
      cmd: exec sh stages/run.sh audit
      deps:
        - .plans/inputs/code/audit.json
        - .plans/inputs/precision.json
        - .plans/inputs/files/graders/test.json
        - .plans/inputs/files/audits/${key}.json
        - .plans/audits/${key}/${key}.json
        - data/curated/test
        - .plans/inputs/settings/audits/${key}.json
        - .plans/inputs/settings/chat.json
        - .plans/inputs/settings/evaluation.json
      outs: ["reports/audits/${key}.json", "records/audit/${key}.json"]
      meta: {gpus: 1}

  report:
    cmd: exec sh stages/run.sh report
    deps:
      - .plans/inputs/code/report.json
      - .plans/inputs/settings/report.json
      - data/curated/curation.json
      - data/traces
      - data/mined
      - records/teach
      - records/trace
      - records/mine
      - records/distill
      - reports/audits
      - reports/probes
      - reports/responses
    outs: [reports/summary.json, reports/index.html, reports/plots, records/report.json]
    metrics: [reports/metrics.json]

  # DVC restores no stage that has no outputs, so this one runs when the others came from the cache.
  track:
    cmd: exec sh stages/run.sh track
    deps: [records/report.json]
    outs: []

plots:
  - reports/plots/accuracy.json:
      template: bar_horizontal
      x: accuracy
      y: model
      title: Test accuracy
  - reports/plots/training.json:
      template: stages/curves.vl.json
      x: step
      y: value
      title: Training curves
