# SmolLM2 with a calculator, through every stage. docs/how-to/agents.md explains environments.
format: 1
seeds: [0]

chat:
  system: Solve it briefly.

data:
  train:
    sums: &sums {generator: arithmetic, problems: 200, environment: {name: calculator, max_turns: 4}}
  test:
    sums: {<<: *sums, problems: 100}
  validation_problems: 32

shared:
  budget: &budget {steps: 4, prompts_per_step: 4, learning_rate: 2.0e-5, max_new_tokens: 24}

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    # It has never seen a call of this tool, so it is shown a few.
    warm_start: {steps: 12, prompts_per_step: 4, learning_rate: 1.0e-4, decay: linear}
  large:
    hub: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951

teachers:
  plain:
    start: small
    method: {name: grpo, rollouts: 4}
    training: {<<: *budget}

traces:
  own_episodes: {model: small, problems: 24, sampling: {max_new_tokens: 24}}

mined:
  lessons:
    kind: skills
    traces: own_episodes
    annotator: large
    analysis: {sampling: {max_new_tokens: 28}}

students:
  hindsight:
    start: small
    method:
      name: seed
      rollouts: 4
      skills: lessons
      analyser_training: {steps: 2, prompts_per_step: 4, learning_rate: 2.0e-5}
    training: {<<: *budget}

probe: {problems: 16, total_rollouts: 16, max_new_tokens: 24}

evaluation: {max_new_tokens: 48}
