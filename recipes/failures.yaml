# An expert's failures teach a student, through a teacher that reads them. An episode routes five
# customer messages, and is rewarded only if all five are right, so a failure is mostly right.
# `make failures` gets the data, runs this, and writes its row in docs/explanation/results.md.
format: 1
seeds: [0, 1, 2]

chat:
  system: >-
    Name the team for this message: delivery, pin, transfer, cash, identity, exchange, refund or
    fraud.

data:
  train:
    queues:
      file: data/banking77/train.csv
      grader: exact
      per_answer: 200
      environment: {name: quiz, options: {open_book: 0.15}}
  test:
    queues: {file: data/banking77/test.csv, grader: exact, per_answer: 80, environment: quiz}
  validation_problems: 320

shared:
  # Without a warm-up, AdamW's first steps can ruin so short a run.
  schedule: &schedule {warmup_steps: 2, decay: linear}
  brief: &brief {<<: *schedule, steps: 10, prompts_per_step: 2, learning_rate: 1.0e-4}
  budget: &budget
    <<: *schedule
    flop_budget: 7.7e+12
    prompts_per_step: 3
    learning_rate: 8.0e-5
    max_new_tokens: 4
  # The forward KL averages a failure's slips away. The reverse KL follows them.
  from_reader: &from_reader {name: opd, teacher: reader, rollouts: 1, divergence: forward_kl}
  reflection: &reflection
    name: reflect_rl
    host: *from_reader
    prompt: "{question}\n{attempt}"  # as an open-book quiz is laid out
    share_high: 1
    share_low: 1  # only the teacher reads a failure, so the student has none to be weaned from

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    warm_start: {<<: *brief}

teachers:
  expert:
    start: small
    method: sft
    domains: [queues]
    training: {<<: *schedule, steps: 20, prompts_per_step: 3, learning_rate: 1.5e-4}
  reader:  # SmolLM2 makes little use of an earlier attempt until it is taught to
    start: small
    method: sft
    domains: [open_book]
    training: {<<: *brief}
    seed: each

traces:
  expert_attempts:
    model: expert
    domains: [queues]
    sampling: {max_new_tokens: 4, temperature: 0}

mined:
  failures: {kind: golden_negatives, traces: expert_attempts}
  others_failures: {kind: golden_negatives, traces: expert_attempts, shuffled: true}

students:
  reflective:
    start: small
    method: {<<: *reflection, negatives: failures}
    negatives: failures
    training: {<<: *budget}
  reflective_on_others:
    start: small
    method: {<<: *reflection, negatives: others_failures}
    negatives: failures
    training: {<<: *budget}
  copied:
    start: small
    method: *from_reader
    negatives: failures
    training: {<<: *budget}
  reinforced:
    start: small
    method: {name: grpo, rollouts: 8}
    domains: [queues]
    training: {<<: *budget, prompts_per_step: 2, learning_rate: 2.0e-5}

claims:
  reflective:
    says: A teacher that reads an expert's failure teaches more than one that does not
    benchmark: queues
    beats: [copied, reinforced]
    control: reflective_on_others
    control_has: another problem's failure

probe: false
drift: false

evaluation: {max_new_tokens: 4}
