# The smallest useful recipe: GRPO on one model, which is tested before and after.
seeds: [0]
chat: {system: Solve it briefly.}
data:
  train:
    arithmetic: {generator: arithmetic, problems: 300, max_operations: 1}
  held_out_problems: 100
models:
  small: {hub: HuggingFaceTB/SmolLM2-135M-Instruct}
students:
  trained: {start: small, method: grpo, training: {steps: 12, learning_rate: 3.0e-5, max_new_tokens: 32}}
probe: false
