# Arms that test the probe, on replies that are labels. Some have sound settings, and some make a
# usual mistake. docs/explanation/probes.md has the score. Get the data first, with
# `reflectory download banking77` in the workspace.
format: 1
seeds: [0]
precision: bf16  # on a CPU without bfloat16 units, fp32 is faster

chat:
  system: >-
    Name the team for this message: delivery, pin, transfer, cash, identity, exchange, refund or
    fraud.

data:
  seed: 3
  train:
    messages: {file: data/banking77/train.csv, grader: exact, per_answer: 160}
  test:
    messages: {file: data/banking77/test.csv, grader: exact, per_answer: 80}
  validation_problems: 256

shared:
  budget: &budget
    steps: 24
    prompts_per_step: 8
    learning_rate: 5.0e-5
    warmup_steps: 2
    decay: linear
    max_new_tokens: 4
  student: &student {start: small, training: {<<: *budget}}

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    warm_start: {<<: *budget, steps: 8, learning_rate: 1.0e-4}

teachers:
  expert:
    start: small
    method: sft
    training: {<<: *budget, steps: 30, prompts_per_step: 12, learning_rate: 1.5e-4}
  novice:
    start: small
    method: sft
    training: {<<: *budget, steps: 3, learning_rate: 1.0e-5}

students:
  supervised: {<<: *student, method: sft}
  supervised_slowly: {start: small, method: sft, training: {<<: *budget, learning_rate: 3.0e-7}}
  reinforced: {start: small, method: rloo, training: {<<: *budget, learning_rate: 2.0e-5}}
  reinforced_wildly: {start: small, method: dr_grpo, training: {<<: *budget, learning_rate: 5.0e-4}}
  reinforced_adapter:
    start: small
    method: maxrl
    adapter: {rank: 16}
    training: {<<: *budget, learning_rate: 5.0e-4}
  copied: {<<: *student, method: {name: opd, teacher: expert, tokens: full, rollouts: 1}}
  copied_novice: {<<: *student, method: {name: opd, teacher: novice, tokens: full, rollouts: 1}}
  shifted: {<<: *student, method: {name: w2s_opd, contrasts: [{teacher: expert}], rollouts: 1}}
  direct: {<<: *student, method: {name: direct_opd, teacher: expert, rollouts: 1}}

rivals: false
drift: false

evaluation: {max_new_tokens: 4, batch_rows: 160}
