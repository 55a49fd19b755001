# The teacher of the recipe `weak_teacher`, with SmolLM2-1.7B as its student. This is a trial with
# one seed, and needs 17 GB of memory. docs/explanation/results.md has its figures.
format: 1
seeds: [0]

chat:
  system: Solve it briefly.

data:
  train:
    arithmetic: {generator: arithmetic, problems: 400, max_operations: 1}
  test:
    arithmetic: {generator: arithmetic, problems: 120, max_operations: 1}
  validation_problems: 20

shared:
  budget: &budget
    flop_budget: 3.0e+13  # about as many steps as the 360M students have
    prompts_per_step: 8
    learning_rate: 3.0e-4
    warmup_steps: 2
    decay: linear
    max_new_tokens: 24
  student: &student
    start: large
    adapter: {rank: 16, merge: false}
    training: {<<: *budget}

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  large:
    hub: HuggingFaceTB/SmolLM2-1.7B-Instruct
    revision: 31b70e2e869a7173562077fd711b654946d38674

teachers:
  weak:
    start: small
    method: {name: grpo, rollouts: 8}
    training:
      steps: 20
      prompts_per_step: 8
      updates_per_step: 2
      learning_rate: 3.0e-5
      warmup_steps: 2
      decay: linear
      temperature: 0.7
      max_new_tokens: 28

students:
  shifted:
    <<: *student
    method: {name: w2s_opd, contrasts: [{teacher: weak, alpha: 0.5}], rollouts: 1}
  direct:
    <<: *student
    method: {name: direct_opd, teacher: weak, anchor: exact, rollouts: 1}
  reinforced:
    <<: *student
    method: {name: grpo, rollouts: 4}
    training: {<<: *budget, prompts_per_step: 4}

probe: false
rivals: false
drift: false

evaluation: {max_new_tokens: 256, batch_rows: 30}
