# A weak-to-strong arm on GSM8K, for a few steps: a starting point to scale up.
# Put train.jsonl and test.jsonl from github.com/openai/grade-school-math in data/gsm8k/.
format: 1
seeds: [0]

chat:
  system: Solve it briefly.

data:
  train:
    gsm8k: {file: data/gsm8k/train.jsonl}
  test:
    gsm8k: {file: data/gsm8k/test.jsonl, problems: 32}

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
    # The 135M model seldom solves these, so it learns the format before it is rewarded.
    phases:
      - method: sft
        training: {steps: 4, prompts_per_step: 4, learning_rate: 2.0e-5}
      - method: grpo
        training: {steps: 2, prompts_per_step: 2, learning_rate: 2.0e-5, max_new_tokens: 128}

students:
  weak_to_strong:
    start: large
    method:
      name: w2s_opd
      contrasts: [{teacher: weak, alpha: 0.5}]
      rollouts: 1
    training:
      steps: 2
      prompts_per_step: 4
      learning_rate: 2.0e-5
      max_new_tokens: 96
      micro_batch_tokens: 512

evaluation: {max_new_tokens: 256}
