# Trains on MAWPS and tests on all of SVAMP: three ways to learn from a weak teacher, against RL on
# the student itself. docs/explanation/results.md says where to get the files.
format: 1
seeds: [0, 1, 2]
precision: bf16  # on a CPU without bfloat16 units, fp32 is faster

chat:
  system: Solve it briefly.

data:
  train:
    singleop: {file: data/word_problems/singleop.jsonl}
    addsub: {file: data/word_problems/addsub.jsonl}
    singleeq: {file: data/word_problems/singleeq.jsonl}
    multiarith: {file: data/word_problems/multiarith.jsonl}
  test:
    svamp: {file: data/word_problems/SVAMP.json}
  validation_problems: 200

shared:
  # Every arm stops when it has spent the same tokens, long before its last step.
  budget: &budget
    steps: 40
    token_budget: 16000
    max_new_tokens: 48
    micro_batch_tokens: 512
  distilling: &distilling {<<: *budget, prompts_per_step: 12}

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
    # On the two harder sets, the 135M model earns too little reward to learn from.
    domains: [singleop, addsub]
    method: {name: grpo, rollouts: 8}
    training:
      steps: 40
      prompts_per_step: 6
      updates_per_step: 2
      learning_rate: 3.0e-5
      max_new_tokens: 32

students:
  direct:
    start: large
    method: {name: direct_opd, teacher: weak, rollouts: 1}
    training: {<<: *distilling, learning_rate: 3.0e-5}
  shifted:
    start: large
    method: {name: w2s_opd, contrasts: [{teacher: weak, alpha: 0.5}], rollouts: 1}
    training: {<<: *distilling, learning_rate: 1.0e-5, max_new_tokens: 96}
  copied:
    start: large
    method: {name: opd, teacher: weak, rollouts: 1}
    training: {<<: *distilling, learning_rate: 1.0e-5, max_new_tokens: 96}
  reinforced:
    start: large
    method: {name: grpo, rollouts: 6}
    training: {<<: *budget, prompts_per_step: 4, learning_rate: 1.0e-5}

probe: {total_rollouts: 32}

evaluation: {max_new_tokens: 160, batch_rows: 200}
