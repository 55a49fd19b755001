# SmolLM2-1.7B edits the generator of the lab's task for a tiny model. It is an untuned trial of
# `ode`. `make evolving` runs this, and writes its table in docs/explanation/lab-results.md.
format: 1
seeds: [0]

data:
  seed: 0
  train:
    hard: {chains: &hard {operators: [add, sub], shortest: 6, muls: 4}, problems: 600}
  test:
    hard: {chains: {<<: *hard}, problems: 200}
  validation_problems: 100

shared:
  brief: &brief {max_new_tokens: 8, batch_rows: 512}
  pupil: &pupil
    start: weak
    training: {steps: 20, prompts_per_step: 16, learning_rate: 1.0e-3, <<: *brief, micro_batch_tokens: 4096}
    repeats: 5
  # The generator's solutions would teach the task by themselves, whatever its settings were.
  ode: &ode {name: ode, imitation_training: null}

models:
  weak:
    config:
      model_type: llama
      num_hidden_layers: 2
      hidden_size: 64
      intermediate_size: 192
      num_attention_heads: 4
      rope_parameters: {rope_type: default, rope_theta: 100}
      initializer_range: 0.06
      tie_word_embeddings: false
    corpus: {task: chains, habit: 0.8, operators: [add, sub, mul]}
    warm_start:
      steps: 1000
      prompts_per_step: 64
      learning_rate: 3.0e-3
      warmup_steps: 30
      decay: linear
      betas: [0.9, 0.98]
      weight_decay: 0.01
      micro_batch_tokens: 4096
    seed: 0
  editor:
    hub: HuggingFaceTB/SmolLM2-1.7B-Instruct
    revision: 31b70e2e869a7173562077fd711b654946d38674

traces:
  attempts: {model: weak, problems: 16, sampling: {<<: *brief}}

mined:
  fitted: &fitted
    kind: evolved
    traces: attempts
    model: weak
    editor: editor
    chains: {<<: *hard}
    tried: 16
    criteria: ["Is the task neither trivial nor hopeless for this solver?"]
    sampling: {<<: *brief}
    writing: {max_new_tokens: 64}
  unfitted: {<<: *fitted, rounds: 1, tried: 1, writing: {max_new_tokens: 1}}  # too short for an edit

students:
  plain: {<<: *pupil, method: grpo}
  evolved: {<<: *pupil, method: {<<: *ode, problems: fitted}}
  unevolved: {<<: *pupil, method: {<<: *ode, problems: unfitted}}

claims:
  evolved:
    says: Problems that were fitted to the model teach the hard task better than that task does
    benchmark: hard
    beats: [plain]
    control: unevolved
    control_has: a generator that is never edited

probe: false
rivals: false
drift: false

evaluation: {temperature: 1, <<: *brief}
