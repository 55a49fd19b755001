# Does a vote help SmolLM2-135M, and can its gain be trained in, so that one reply is enough?
# `make distilled_vote` runs this, and writes its tables in docs/explanation/results.md.
format: 1
seeds: [0]

chat:
  system: Solve it briefly.

data:
  seed: 11
  train:
    arithmetic: {generator: arithmetic, problems: 200, max_operations: 1}
  test:
    arithmetic: {generator: arithmetic, problems: 160, max_operations: 1}
  validation_problems: 48

shared:
  vote: &vote {name: majority_vote, samples: 8}
  student: &student
    start: small
    training: {steps: 10, prompts_per_step: 8, learning_rate: 5.0e-5, warmup_steps: 2, decay: linear}

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac

traces:
  votes: {model: small, strategy: {<<: *vote}, sampling: {max_new_tokens: 64, batch_rows: 160}}
  samples: {model: small, sampling: {max_new_tokens: 64, temperature: 0.7}}

students:
  voted: {start: small, method: {<<: *vote}}
  distilled: {<<: *student, method: {name: sft, demonstrations: votes}}
  imitated: {<<: *student, method: {name: sft, demonstrations: samples}}

claims:
  distilled:
    says: A model that imitates its own votes needs only one reply
    benchmark: arithmetic
    beats: [small, imitated, voted]
    control: imitated
    control_has: right replies that had no vote

probe: false
drift: false

evaluation: {max_new_tokens: 64, batch_rows: 160}
