# The graph of every recipe. Each map in params.yaml makes one stage per entry.
#
# A stage depends on small files under .plans/ rather than on whole layers: they hold the hashes
# of just the code, files and models that it uses. See docs/architecture.md.
# `meta.gpus` is how many GPUs the Prefect flow reserves for a stage, unless its `compute` has more.
# `exec` makes DVC the parent of a stage, which can then tell when DVC has died.
stages:
  inputs:
    cmd: exec sh stages/run.sh inputs
    always_changed: true
    outs: [.plans/inputs]

  curate:
    cmd: exec sh stages/run.sh curate
    deps: [.plans/inputs/code/curate.json, .plans/inputs/files/data.json]
    params: [data]
    outs:
      - data/curated/train.parquet
      - data/curated/validation.parquet
      - data/curated/test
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
      params: [chat, "models.${key}"]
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
        - .plans/inputs/files/graders/train.json
        - .plans/teachers/${key}.json
        - data/curated/train.parquet
        - data/curated/validation.parquet
      params: [chat, "teachers.${key}"]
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
        - .plans/inputs/files/graders/train.json
        - .plans/inputs/files/traces/${key}.json
        - .plans/traces/${key}.json
        - data/curated/train.parquet
      params: [chat, "traces.${key}"]
      outs: ["data/traces/${key}", "records/trace/${key}.json"]
      meta: {gpus: 1}

  plan_mined:
    cmd: exec sh stages/run.sh plan mined
    deps:
      - .plans/inputs/code/plan.json
      - .plans/inputs/wiring/mined.json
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
      params: [chat, "mined.${key}"]
      outs: ["data/mined/${key}", "records/mine/${key}.json"]
      meta: {gpus: 1}

  plan_students:
    cmd: exec sh stages/run.sh plan students
    deps:
      - .plans/inputs/code/plan.json
      - .plans/inputs/wiring/students.json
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
        - .plans/inputs/files/graders/train.json
        - .plans/students/${key}.json
        - data/curated/train.parquet
      params: [chat, probe, "students.${key}"]
      outs: ["reports/probes/${key}.json", "records/probe/${key}.json"]
      meta: {gpus: 1}

  distill:
    matrix: {arm: "${students}", seed: "${seeds}"}
    cmd: exec sh stages/run.sh distill
    deps:
      - .plans/inputs/code/distill.json
      - .plans/inputs/precision.json
      - .plans/inputs/files/graders/train.json
      - .plans/students/${item.arm}.json
      - data/curated/train.parquet
      - data/curated/validation.parquet
    params: [chat, "students.${item.arm}"]
    outs: ["models/students/${key}", "records/distill/${key}.json"]
    meta: {gpus: 1}

  evaluate_start:
    foreach: ${models}
    do:
      cmd: exec sh stages/run.sh evaluate models/start/${key}
      deps:
        - .plans/inputs/code/evaluate.json
        - .plans/inputs/precision.json
        - .plans/inputs/files/graders/test.json
        - data/curated/test
        - models/start/${key}
      params: [chat, evaluation]
      outs: ["reports/responses/${key}", "records/evaluate_start/${key}.json"]
      meta: {gpus: 1}

  evaluate_teacher:
    foreach: ${teachers}
    do:
      cmd: exec sh stages/run.sh evaluate models/teachers/${key}
      deps:
        - .plans/inputs/code/evaluate.json
        - .plans/inputs/precision.json
        - .plans/inputs/files/graders/test.json
        - data/curated/test
        - models/teachers/${key}
      params: [chat, evaluation]
      outs: ["reports/responses/${key}", "records/evaluate_teacher/${key}.json"]
      meta: {gpus: 1}

  evaluate:
    matrix: {arm: "${students}", seed: "${seeds}"}
    cmd: exec sh stages/run.sh evaluate models/students/${key}
    deps:
      - .plans/inputs/code/evaluate.json
      - .plans/inputs/precision.json
      - .plans/inputs/files/graders/test.json
      - data/curated/test
      - models/students/${key}
    params: [chat, evaluation]
    outs: ["reports/responses/${key}", "records/evaluate/${key}.json"]
    meta: {gpus: 1}

  report:
    cmd: exec sh stages/run.sh report
    deps:
      - .plans/inputs/code/report.json
      - data/curated/curation.json
      - data/traces
      - data/mined
      - records/teach
      - records/trace
      - records/mine
      - records/distill
      - reports/probes
      - reports/responses
    params: [seeds, models, teachers, traces, mined, students]
    outs: [reports/summary.json, reports/index.html, reports/plots, records/report.json]
    metrics: [reports/metrics.json]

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
