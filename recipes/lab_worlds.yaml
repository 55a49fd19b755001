# The lab for simulated environments, in the crafting world. docs/explanation/lab.md explains it.
format: 1
seeds: [0]

data:
  seed: 0
  train:
    quests: {environment: {name: crafting, options: {horizon: [3, 5], quality: 0.5}}, problems: 1000}
  test:
    quests: {environment: {name: crafting, options: {horizon: [3, 5]}}, problems: 300}
  validation_problems: 300

shared:
  budget: &budget
    steps: 16
    prompts_per_step: 8
    learning_rate: 1.0e-3
    max_new_tokens: 5
    batch_rows: 128
    micro_batch_tokens: 4096
  brief: &brief {max_new_tokens: 5, batch_rows: 512}
  agent: &agent {start: novice, training: {<<: *budget}, repeats: 5}
  world: &world
    transitions: seen
    world_prompt: "{question} {history} then {action} so"
    end_mark: end
    score_mark: score
    world_training: &learning {steps: 150, prompts_per_step: 32, learning_rate: 2.0e-3, decay: linear, max_new_tokens: 6, batch_rows: 512, micro_batch_tokens: 4096}
  dream: &dream {name: dream_gym, <<: *world, examples: 0, variations: 0}
  criticised: &criticised
    name: ds_world
    <<: *world
    retry_prompt: "{criticism} then {question}"
    reflection_training: {<<: *budget, steps: 8, learning_rate: 1.0e-4, max_new_tokens: 6}
  imitation: &imitation {<<: *budget, steps: 40, prompts_per_step: 16}
  planning: &planning
    name: imagine_then_plan
    <<: *world
    most_depth: 2
    depth_prompt: "{question} {history} depth"
    future_prompt: "seen {future} then {question}"
    imitation_training: {<<: *imitation}
  # As many episodes as `own_episodes` has.
  real: &real {<<: *budget, steps: 8, prompts_per_step: 4}

models:
  novice:
    config:
      model_type: llama
      num_hidden_layers: 3
      hidden_size: 96
      intermediate_size: 256
      num_attention_heads: 4
      rope_parameters: {rope_type: default, rope_theta: 100}
      initializer_range: 0.06
      tie_word_embeddings: false
    corpus:
      task: crafting
      horizon: [1, 5]
      quality: 0.5
      advised_quality: 0.7
      further_words: [so, end, "0", "1", "2", depth, score, output, keywords]
    warm_start:
      steps: 1200
      prompts_per_step: 48
      learning_rate: 3.0e-3
      warmup_steps: 30
      decay: linear
      betas: [0.9, 0.98]
      weight_decay: 0.01
      micro_batch_tokens: 4096
    seed: 0

traces:
  own_episodes: {model: novice, problems: 256, sampling: {<<: *brief}}
  few_episodes: {model: novice, problems: 16, sampling: {<<: *brief}}

mined:
  seen: {kind: transitions, traces: own_episodes}
  glimpsed: {kind: transitions, traces: few_episodes}

students:
  plain: {<<: *agent, method: grpo, training: {<<: *real}}
  dreaming: {<<: *agent, method: {<<: *dream}}
  dreaming_wrongly: {<<: *agent, method: {<<: *dream, transitions: glimpsed}}
  criticised: {<<: *agent, method: {<<: *criticised}}
  criticised_wrongly: {<<: *agent, method: {<<: *criticised, transitions: glimpsed}}
  imitating:
    start: novice
    repeats: 5
    phases:
      - {method: sft, training: {<<: *imitation, steps: 90, prompts_per_step: 32}}  # as many as `planning` sees
      - {method: grpo, training: {<<: *real, steps: 4, prompts_per_step: 8}}
  planning: {<<: *agent, method: {<<: *planning}, training: {<<: *real}}
  planning_blindly:
    <<: *agent
    method: {<<: *planning, future_prompt: "ignore {future} then {question}"}
    training: {<<: *real}

probe: false
rivals: false
drift: false

evaluation: {temperature: 1, samples: 2, <<: *brief}

claims:
  dreaming:
    says: Episodes teach more through a world model than directly, at equal real episodes
    benchmark: quests
    beats: [plain]
    control: dreaming_wrongly
    control_has: a world model from a sixteenth of the episodes
  criticised:
    says: RL on criticism makes the world model a better place to train in
    benchmark: quests
    beats: [plain, dreaming]
    control: criticised_wrongly
    control_has: a world model from a sixteenth of the episodes
  planning:
    says: Imagining a few turns before each action beats imitation and RL alone
    benchmark: quests
    beats: [imitating]
    control: planning_blindly
    control_has: imagined turns that it was pre-trained to ignore
