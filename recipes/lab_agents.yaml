# The lab for agents: episodes of several turns in the crafting world.
# docs/explanation/lab.md explains the task. The set-up was settled on validation problems.
format: 1
seeds: [0]

data:
  seed: 0
  train:
    quests: {environment: {name: crafting, options: {horizon: [3, 5], quality: 0.3}}, problems: 1000}
  test:
    quests: {environment: {name: crafting, options: {horizon: [3, 5]}}, problems: 300}
  validation_problems: 300

shared:
  budget: &budget
    steps: 8
    prompts_per_step: 8
    learning_rate: 1.0e-3
    max_new_tokens: 5
    batch_rows: 128
    micro_batch_tokens: 4096
  agent: &agent {start: novice, training: {<<: *budget}, repeats: 8}
  brief: &brief {max_new_tokens: 5, batch_rows: 512}
  hindsight: &hindsight
    name: seed
    prompt: "{skill} {question}"
    weight: 0.1
    analyser_training: {<<: *budget, steps: 2, learning_rate: 3.0e-4}
  # A tip is withdrawn after two steps of success, and steps remain to learn without it.
  bank: &bank
    name: pats
    prompt: "{tips} {question}"
    reviewer: editor
    max_tips: 2
    success_rate_weight: 0.75
    sampling: {max_new_tokens: 6}
  patient: &patient {<<: *agent, training: {<<: *budget, steps: null, flop_budget: 1.2e+10}}
  retry: &retry {name: experiential_rl, rollouts: 4, prompt: "{reflection} {question}", max_reflection_tokens: 5}
  retrieval: &retrieval {name: heuristic_retrieval, prompt: "{skills} {question}", top_k: 1}
  # What `taught` spends.
  replay: &replay {<<: *agent, training: {<<: *budget, steps: null, flop_budget: 1.0e+10, prompts_per_step: 16}}
  # Long enough that the replayed prefix is gone after a quarter of the steps.
  long: &long {<<: *agent, training: {<<: *budget, steps: null, flop_budget: 2.0e+10, learning_rate: 5.0e-4}, repeats: 6}
  bridge: &bridge {name: future_bridge, teacher: expert, look_ahead: 1, shrink_every: 1, demonstrations: expert_episodes}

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
    corpus: {task: crafting, horizon: [1, 5], quality: 0.3, advised_quality: 0.7}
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
  editor:
    config: {model_type: llama, num_hidden_layers: 1, hidden_size: 32, intermediate_size: 64, num_attention_heads: 2}
    corpus: {task: crafting, horizon: [3, 5], quality: 0.3, reviewer: true}
    warm_start: {steps: 150, prompts_per_step: 16, learning_rate: 1.0e-2, decay: linear, micro_batch_tokens: 4096}
    seed: 0

teachers:
  expert: {start: novice, method: grpo, training: {<<: *budget, steps: 80, learning_rate: 3.0e-4}, seed: 0}

traces:
  expert_episodes: {model: expert, sampling: {<<: *brief}}
  own_episodes: {model: novice, sampling: {<<: *brief}}

mined:
  lessons:
    kind: skills
    traces: own_episodes
    annotator: novice
    analysis: {opening: "", sampling: {<<: *brief}, success: &review "{question} {attempt} review", failure: *review}
  asides:
    kind: skills
    traces: own_episodes
    annotator: novice
    analysis: {opening: "", sampling: {<<: *brief}, success: &aside "{question} {attempt} aside", failure: *aside}

students:
  plain: {<<: *agent, method: grpo}
  imitating: {<<: *agent, method: sft}
  hindsight: {<<: *agent, method: {<<: *hindsight, skills: lessons}}
  hindsight_fixed: {<<: *agent, method: {<<: *hindsight, skills: lessons, library: fixed}}
  hindsight_on_asides: {<<: *agent, method: {<<: *hindsight, skills: asides}}
  by_turn: {<<: *agent, method: {name: turnsight, prompt: "seen {hindsight} then {question}"}}
  by_turn_ignoring: {<<: *agent, method: {name: turnsight, prompt: "ignore {hindsight} then {question}"}}
  by_sibling: {<<: *agent, method: {name: step_opsd, prompt: "seen {success} then {question}"}}
  by_sibling_ignoring: {<<: *agent, method: {name: step_opsd, prompt: "ignore {success} then {question}"}}
  plain_longer: {<<: *patient, method: grpo}
  guided: {<<: *patient, method: {<<: *bank, review_prompt: "{question} {failure} edit {mode}"}}
  guided_by_doodles: {<<: *patient, method: {<<: *bank, review_prompt: "{question} {failure} doodle {mode}"}}
  retrying: {<<: *agent, method: {<<: *retry, reflect_prompt: "{question} {attempt} review"}}
  retrying_on_asides: {<<: *agent, method: {<<: *retry, reflect_prompt: "{question} {attempt} aside"}}
  retrieving: {start: novice, method: {<<: *retrieval, skills: lessons}}
  retrieving_asides: {start: novice, method: {<<: *retrieval, skills: asides}}
  taught: {<<: *agent, method: {name: opd, teacher: expert, tokens: sampled}}
  taught_before_rl: {<<: *agent, method: {name: opd, teacher: novice, tokens: sampled}, repeats: 5}
  replayed: {<<: *replay, method: {name: re_opd, teacher: expert, traces: expert_episodes, rollouts: 1}}
  replayed_before_rl: {<<: *replay, method: {name: re_opd, teacher: novice, traces: expert_episodes, rollouts: 1}, repeats: 5}
  taught_longer: {<<: *long, method: {name: opd, teacher: expert, tokens: sampled, rollouts: 1}}
  bridged: {<<: *long, method: {<<: *bridge}}
  bridges_only: {<<: *long, method: {<<: *bridge, shrink_every: null}}
  prefix_only: {<<: *long, method: {<<: *bridge, look_ahead: 0}}
  bridged_before_rl: {<<: *long, method: {<<: *bridge, teacher: novice}, repeats: 5}

probe: {batch_rows: 512}

# The lab's models know only the words of their task, and have never read a prompt with examples.
rivals: false
drift: false

evaluation: {temperature: 1, samples: 2, <<: *brief}

claims:
  plain:
    says: One reward at the end of an episode is enough to learn from
    benchmark: quests
    beats: [novice]
    control: imitating
    control_has: more of the poor demonstrations
  hindsight:
    says: Skills written afresh about whole episodes speed RL up, and beat a fixed library
    benchmark: quests
    beats: [plain, hindsight_fixed]
    control: hindsight_on_asides
    control_has: an unrelated skill
  by_turn:
    says: Weighing each turn by what came of it speeds RL up
    benchmark: quests
    beats: [plain]
    control: by_turn_ignoring
    control_has: hindsight that the judge ignores
  by_sibling:
    says: Weighing a failure's tokens by a sibling's success speeds RL up
    benchmark: quests
    beats: [plain]
    control: by_sibling_ignoring
    control_has: a success that the judge ignores
  guided:
    says: Tips in the training prompts leave a gain when they are gone, at equal cost
    benchmark: quests
    beats: [plain_longer]
    control: guided_by_doodles
    control_has: unrelated tips
  retrying:
    says: Reflecting and retrying beats as many fresh attempts
    benchmark: quests
    beats: [plain]
    control: retrying_on_asides
    control_has: an unrelated reflection
  retrieving:
    says: Retrieved heuristics help with no training (extra context at test time)
    benchmark: quests
    beats: [novice, plain]
    control: retrieving_asides
    control_has: an unrelated heuristic
  taught:
    says: A teacher's signal on every turn beats the reward, with half the episodes
    benchmark: quests
    beats: [plain]
    control: taught_before_rl
    control_has: the teacher before RL
  replayed:
    says: Single turns after a teacher's history teach as well as whole episodes, at equal cost
    benchmark: quests
    beats: [taught, novice]
    control: replayed_before_rl
    control_has: the teacher before RL
  bridged:
    says: Bridges and a shrinking prefix beat plain distillation, and either alone, at equal cost
    benchmark: quests
    beats: [taught_longer, bridges_only, prefix_only]
    control: bridged_before_rl
    control_has: the teacher before RL
