# SmolVLM-256M zooms in on two small digits and adds them. It is a short, untuned trial of `drim`.
# `make zooming` runs this, and writes its table in docs/explanation/results.md.
format: 1
seeds: [0]

chat:
  image_options:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

data:
  train:
    sums: &sums
      scenes: {questions: [digit_sum], most_shapes: 2}
      environment: {name: image_bank, max_turns: 3}
      problems: 260
  test:
    sums: {<<: *sums, problems: 60}
  validation_problems: 16

models:
  seer:
    hub: HuggingFaceTB/SmolVLM-256M-Instruct
    revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
    warm_start: {steps: 40, prompts_per_step: 4, learning_rate: 1.0e-4, warmup_steps: 2, decay: linear}

students:
  reinforced: &reinforced
    start: seer
    method: {name: drim, rollouts: 4, weight: 0}  # GRPO, with the same curves
    training: {steps: 8, prompts_per_step: 3, learning_rate: 1.0e-5, max_new_tokens: 72}
  exploring: {<<: *reinforced, method: {name: drim, rollouts: 4}}

claims:
  exploring:
    says: A penalty for zooming twice at one place teaches more than the reward alone
    benchmark: sums
    beats: [seer, reinforced]
    control: reinforced
    control_has: no penalty

probe: false
rivals: false
drift: false

evaluation: {max_new_tokens: 72}
