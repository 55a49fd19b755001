# Every stage but the audits, and the headline methods, on tiny models and with no download.
# It shows that the machinery works. Its accuracies mean nothing.
format: 1
seeds: [0]

data:
  train:
    arithmetic: {generator: arithmetic, problems: 200}
  test:
    arithmetic: {generator: arithmetic, problems: 40}
  validation_problems: 16

shared:
  training: &training
    steps: 24
    prompts_per_step: 4
    learning_rate: 3.0e-4
    max_new_tokens: 44

models:
  tiny:
    config:
      model_type: llama
      hidden_size: 64
      intermediate_size: 128
      num_hidden_layers: 2
      num_attention_heads: 4
      num_key_value_heads: 2
    warm_start: {steps: 250, prompts_per_step: 16, learning_rate: 5.0e-3, warmup_steps: 10}

teachers:
  weak:
    start: tiny
    method: grpo
    training: {<<: *training}

traces:
  attempts:
    model: tiny
    sampling: {max_new_tokens: 44}

mined:
  failures:
    kind: golden_negatives
    traces: attempts
  lessons:
    kind: skills
    traces: attempts
    annotator: weak
    analysis:
      # The tiny model cannot go on from an opening, but each of its replies starts with a method.
      opening: ""
      sampling: {max_new_tokens: 16, temperature: 0}

students:
  direct:
    start: tiny
    method: {name: direct_opd, teacher: weak}
    training: {<<: *training}
    validation: {every_steps: 12, keep: best}
  reflective:
    start: tiny
    method: {name: reflect_rl, negatives: failures}
    training: {<<: *training}
  hindsight:
    start: tiny
    method:
      name: seed
      skills: lessons
      analyser_training: {steps: 6, learning_rate: 3.0e-4}
    training: {<<: *training}

probe: {problems: 16, total_rollouts: 64, max_new_tokens: 44}

evaluation: {max_new_tokens: 56, samples: 4, temperature: 0.7}

checkpoints: {every_steps: 4}
