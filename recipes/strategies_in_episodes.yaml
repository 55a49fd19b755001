# The strategies for episodes on SmolLM2-360M with a calculator, beside a majority vote.
# `make strategies_in_episodes` runs this, and writes its table in docs/explanation/results.md.
format: 1
seeds: [0]

chat:
  system: Solve it briefly.

data:
  seed: 11
  train:
    sums: &sums {generator: arithmetic, problems: 120, environment: {name: calculator, max_turns: 4}}
  test:
    sums: {<<: *sums, problems: 40}
  validation_problems: 16

models:
  large:
    hub: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951
    # It has never seen a call of this tool, so it is shown a few.
    warm_start: {steps: 6, prompts_per_step: 4, learning_rate: 5.0e-5, decay: linear}

students:
  voted: {start: large, method: {name: majority_vote, samples: 6}}
  retraced: {start: large, method: {name: re_trac, rounds: 2}}
  mirrored: {start: large, method: {name: mirror, episodes: 2, redrafts: 1}}
  introspective: {start: large, method: {name: introspection, plans: 2}}

probe: false
rivals: false
drift: false

evaluation: {max_new_tokens: 48}
