# yaml-language-server: $schema=params.schema.json
# The default recipe. An expert's failures teach a student, through a teacher that reads them.
# An episode routes five messages and is rewarded only if all are right, so a failure is mostly
# right. docs/reference/params.md describes every key.
format: 1
seeds: [0]

chat:
  system: >-
    Name the team for this message: delivery, returns, billing, repairs, stock, offers, advice or
    safety.

data:
  train:
    queues:
      generator: tickets
      problems: 2200
      environment: {name: quiz, options: {open_book: 0.1}}
  test:
    queues: {generator: tickets, problems: 540, environment: quiz}
  validation_problems: 320

shared:
  # Without a warm-up, AdamW's first steps can ruin so short a run.
  schedule: &schedule {warmup_steps: 2, decay: linear}
  brief: &brief {<<: *schedule, steps: 10, prompts_per_step: 2, learning_rate: 1.0e-4}
  budget: &budget
    <<: *schedule
    flop_budget: 1.0e+13
    prompts_per_step: 3
    learning_rate: 1.2e-4
    max_new_tokens: 4
  # The forward KL averages a failure's slips away. The reverse KL follows them.
  from_reader: &from_reader {name: opd, teacher: reader, rollouts: 1, divergence: forward_kl}
  reflection: &reflection
    name: reflect_rl
    host: {<<: *from_reader}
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
    training: {<<: *schedule, steps: 16, prompts_per_step: 3, learning_rate: 1.5e-4}
  reader:  # SmolLM2 makes little use of an earlier attempt until it is taught to
    start: small
    method: sft
    domains: [open_book]
    training: {<<: *brief, steps: 16, learning_rate: 1.5e-4}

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
  reflective_on_others:  # the control, whose teacher reads another quiz's failure
    start: small
    method: {<<: *reflection, negatives: others_failures}
    negatives: failures
    training: {<<: *budget}
  reinforced:  # the baseline
    start: small
    method: {name: grpo, rollouts: 8}
    domains: [queues]
    training: {<<: *budget, prompts_per_step: 2, learning_rate: 2.0e-5}

probe: false  # without this line, each arm's gain is forecast before it is trained

evaluation: {max_new_tokens: 4}

