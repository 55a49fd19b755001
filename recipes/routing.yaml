# Routes a bank's customer messages to eight teams. A reply is one word, so its length explains no
# gain. docs/how-to/routing.md explains the recipe, and how to use your own labels.
# Get the data first, with `reflectory download banking77` in the workspace.
format: 1
seeds: [0]

chat:
  system: >-
    Name the team for this message: delivery, pin, transfer, cash, identity, exchange, refund or
    fraud.

data:
  train:
    messages: {file: data/banking77/train.csv, grader: exact, per_answer: 160}
  test:
    messages: {file: data/banking77/test.csv, grader: exact, per_answer: 60}
  validation_problems: 320

shared:
  # Both starts first learn to reply with a bare label, so that later gains are not of that kind.
  # A much shorter warm start can leave a model giving one label to everything, which RL keeps.
  warm_start: &warm_start {steps: 6, prompts_per_step: 8, learning_rate: 1.0e-4, decay: linear}
  budget: &budget
    flop_budget: 1.0e+13
    prompts_per_step: 8
    learning_rate: 2.0e-5
    decay: linear
    max_new_tokens: 4

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    warm_start: {<<: *warm_start}
  large:
    hub: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951
    warm_start: {<<: *warm_start}

teachers:
  weak:
    start: small
    method: {name: grpo, rollouts: 16}
    training: {<<: *budget, flop_budget: 6.0e+12, prompts_per_step: 16, learning_rate: 3.0e-5}

students:
  direct:
    start: large
    method: {name: direct_opd, teacher: weak, rollouts: 1}
    training: {<<: *budget}
  shifted:
    start: large
    method: {name: w2s_opd, contrasts: [{teacher: weak}], rollouts: 1}
    training: {<<: *budget}
  copied:
    start: large
    method: {name: opd, teacher: weak, tokens: full, rollouts: 1}
    training: {<<: *budget}
  reinforced:
    start: large
    method: {name: grpo, rollouts: 8}
    training: {<<: *budget}

evaluation: {max_new_tokens: 8, batch_rows: 160}
