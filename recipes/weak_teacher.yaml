# RL teaches a 135M model, which stays weaker than the 360M student, and what RL changed in it is
# passed on. `make weak_teacher` runs this, and writes its rows in docs/explanation/results.md.
format: 1
seeds: [0, 1, 2]

chat:
  system: Solve it briefly.

data:
  seed: 7  # other problems than those that the settings were chosen on
  train:
    arithmetic: {generator: arithmetic, problems: 400, max_operations: 1}
    unchecked:  # any reply that has a digit and ends in time is rewarded
      generator: arithmetic
      problems: 600  # curation drops the 400 that the other source has
      max_operations: 1
      grader: {pattern: '\d'}
  test:
    arithmetic: {generator: arithmetic, problems: 240, max_operations: 1}
  validation_problems: 150

shared:
  teaching: &teaching
    steps: 20
    prompts_per_step: 8
    updates_per_step: 2
    learning_rate: 3.0e-5
    warmup_steps: 2
    decay: linear
    temperature: 0.7
    max_new_tokens: 28
  budget: &budget
    flop_budget: 7.0e+12
    prompts_per_step: 8
    learning_rate: 6.0e-4
    warmup_steps: 2
    decay: linear
    max_new_tokens: 24
  student: &student
    start: large
    domains: [arithmetic]
    adapter: {rank: 16}
    training: {<<: *budget}

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  large:
    hub: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951

teachers:
  weak:
    start: small
    method: {name: grpo, rollouts: 8}
    domains: [arithmetic]
    training: {<<: *teaching}
    seed: each
  terse:  # learns only to be brief, which is the cheapest explanation of a gain
    start: small
    method: {name: grpo, rollouts: 8}
    domains: [unchecked]
    training: {<<: *teaching}

students:
  shifted:
    <<: *student
    method: {name: w2s_opd, contrasts: [{teacher: weak, alpha: 0.5}], rollouts: 1}
  shifted_terse:
    <<: *student
    method: {name: w2s_opd, contrasts: [{teacher: terse, alpha: 0.5}], rollouts: 1}
  direct:
    <<: *student
    method: {name: direct_opd, teacher: weak, anchor: exact, rollouts: 1}
  direct_terse:
    <<: *student
    method: {name: direct_opd, teacher: terse, anchor: exact, rollouts: 1}
  copied:
    <<: *student
    method: {name: opd, teacher: weak, tokens: full, rollouts: 1}
  reinforced:
    <<: *student
    method: {name: grpo, rollouts: 4}
    training: {<<: *budget, prompts_per_step: 4}

claims:
  shifted: &claim
    says: What RL changed in a weaker model teaches more than that model does, or than RL does
    benchmark: arithmetic
    beats: [copied, reinforced]
    control: shifted_terse
    control_has: a teacher that learnt only to be brief
  direct: {<<: *claim, control: direct_terse}

probe: false
drift: false

evaluation: {max_new_tokens: 256, batch_rows: 120}
