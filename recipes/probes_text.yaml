# Arms that test the probe, on replies that are free text. Some have sound settings, and some make
# a usual mistake. docs/explanation/probes.md has the score.
format: 1
seeds: [0]
precision: bf16  # on a CPU without bfloat16 units, fp32 is faster

chat:
  system: Solve it briefly.

data:
  seed: 3
  train:
    arithmetic: {generator: arithmetic, problems: 500, max_operations: 1}
  test:
    arithmetic: {generator: arithmetic, problems: 240, max_operations: 1}
  validation_problems: 128

shared:
  budget: &budget
    steps: 20
    prompts_per_step: 8
    learning_rate: 5.0e-5
    warmup_steps: 2
    decay: linear
    max_new_tokens: 28

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  large:
    hub: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951

students:
  supervised: {start: small, method: sft, training: {<<: *budget}}
  supervised_adapter:
    start: small
    method: sft
    adapter: {rank: 16}
    training: {<<: *budget, learning_rate: 1.0e-5}
  reinforced:
    start: small
    method: {name: dr_grpo, rollouts: 6}
    training: {<<: *budget, temperature: 0.7}
  reinforced_wildly:
    start: small
    method: {name: rloo, rollouts: 4}
    training: {<<: *budget, steps: 14, learning_rate: 5.0e-4}
  copied:
    start: small
    method: {name: opd, teacher: large, tokens: full, rollouts: 1}
    training: {<<: *budget}
  copied_slowly:
    start: small
    method: {name: opd, teacher: large, rollouts: 1}
    training: {<<: *budget, learning_rate: 5.0e-7}

rivals: false
drift: false

evaluation: {max_new_tokens: 96, batch_rows: 120}
