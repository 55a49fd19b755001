# The lab for the distillation family: teachers that differ in what they know and how they write.
# docs/explanation/lab.md explains the task. The set-up was settled on validation problems.
format: 1
seeds: [0]

data:
  seed: 0
  train:
    mixed: {chains: {}, problems: 1500}
    muls: {chains: {operators: [add, sub, mul]}, problems: 750}
    flips: {chains: {operators: [add, sub, flip]}, problems: 750}
  test:
    mixed: {chains: {}, problems: 400}
    muls: {chains: {operators: [add, sub, mul]}, problems: 400}
  validation_problems: 600

shared:
  llama: &llama
    model_type: llama
    num_attention_heads: 4
    rope_parameters: {rope_type: default, rope_theta: 100}
    initializer_range: 0.06
    tie_word_embeddings: false
  pretraining: &pretraining
    steps: 1200
    prompts_per_step: 64
    learning_rate: 3.0e-3
    warmup_steps: 30
    decay: linear
    betas: [0.9, 0.98]
    weight_decay: 0.01
    micro_batch_tokens: 4096
  brief: &brief {max_new_tokens: 8, batch_rows: 512}
  budget: &budget
    steps: 12
    prompts_per_step: 16
    learning_rate: 1.0e-3
    max_new_tokens: 8
    batch_rows: 128
    micro_batch_tokens: 4096
  pupil: &pupil {start: pupil, domains: [mixed], training: {<<: *budget}, repeats: 10}
  # No more than `taught` spends, with probes and the teacher's tokens counted.
  same_cost: &same_cost {<<: *budget, steps: 60, token_budget: 18000}
  # Learning to open with `wait`, and to be right after it, takes longer.
  apprentice: &apprentice {<<: *pupil, start: apprentice, training: {<<: *budget, steps: 60}, repeats: 6}
  same_longer_cost: &same_longer_cost {<<: *budget, steps: 400, token_budget: 100000}
  # The master gives the apprentice's `wait` a very low reward, though it leads to right answers.
  outliers: &outliers {<<: *pupil, start: apprentice, training: &equal {<<: *budget, steps: null, flop_budget: 9.1e+9}}
  # A token for each space makes the same replies twice as long.
  speller: &speller {<<: *pupil, start: speller, training: {<<: *budget, max_new_tokens: 16}}
  both: &both {<<: *pupil, domains: [muls, flips]}
  debate: &debate
    name: mad_opd
    teachers: [pupil, sage]
    rollouts: 4
    rounds: 1
    sampling: {<<: *brief, temperature: 1}
    prompt: "heard {debate} then {question}"
  relay: &relay {name: relay_opd, teacher: sage, rollouts: 4, words: [wait], trigger_top_k: 1, stretches: 1, stretch_tokens: 2}
  window: &window {name: adwin, teacher: expert, shortest: 1, refresh_every: 20, refresh_prompts: 8}
  cold: &cold {name: cold_start, teacher: sage, tokens: sampled, imitation_training: {<<: *budget, steps: 20, prompts_per_step: 64}}
  aligned: &aligned {name: teacher_aligned, teacher: multiplier, tokens: sampled, share: 0.9}

models:
  pupil:
    config: {<<: *llama, num_hidden_layers: 2, hidden_size: 64, intermediate_size: 192}
    corpus: {task: tutoring, habit: 0.8, rethinks: 0.01}
    warm_start: {<<: *pretraining}
    seed: 0
  speller:  # the pupil with another tokenizer
    config: {<<: *llama, num_hidden_layers: 2, hidden_size: 64, intermediate_size: 192}
    corpus: {task: tutoring, habit: 0.8, rethinks: 0.01}
    space_tokens: true
    warm_start: {<<: *pretraining}
    seed: 0
  apprentice:
    config: {<<: *llama, num_hidden_layers: 2, hidden_size: 64, intermediate_size: 192}
    corpus: {task: tutoring, habit: 0.8, rethinks: 0.1}
    warm_start: {<<: *pretraining}
    seed: 0
  sage:
    config: {<<: *llama, num_hidden_layers: 3, hidden_size: 96, intermediate_size: 256}
    corpus: {task: tutoring, habit: 0.8, rethinks: 0.7}
    warm_start: {<<: *pretraining}
    seed: 1
  master:  # seldom has the habits, and never writes `wait`
    config: {<<: *llama, num_hidden_layers: 3, hidden_size: 96, intermediate_size: 256}
    corpus: {task: tutoring, habit: 0.15}
    warm_start: {<<: *pretraining}
    seed: 1

teachers:
  expert: &expert
    start: pupil
    domains: [mixed]
    method: grpo
    training: {<<: *budget, steps: 80, learning_rate: 5.0e-4}
    seed: 0
  multiplier: {<<: *expert, domains: [muls]}
  flipper: {<<: *expert, domains: [flips]}

traces:
  sages_answers: {model: sage, domains: [mixed], problems: 400, sampling: {<<: *brief}}
  own_answers: {model: apprentice, domains: [mixed], problems: 400, sampling: {<<: *brief}}
  own_attempts: {model: pupil, domains: [mixed], samples: 8, sampling: {<<: *brief}}

mined:
  rates: {kind: pass_rates, traces: own_attempts}

students:
  taught: {<<: *pupil, method: {name: opd, teacher: expert, tokens: sampled}}
  translated: {<<: *speller, method: {name: opd, teacher: expert}}
  translated_before_rl: {<<: *speller, method: {name: opd, teacher: pupil}, repeats: 5}
  covering: {<<: *pupil, method: {name: entropy_opd, teacher: expert}}
  covering_before_rl: {<<: *pupil, method: {name: entropy_opd, teacher: pupil}, repeats: 5}
  from_master: {<<: *outliers, method: {name: opd, teacher: master, tokens: sampled}, training: {<<: *equal, learning_rate: 5.0e-4}}
  relaxed: {<<: *outliers, method: {name: reopold, teacher: master}}
  relaxed_by_pupil: {<<: *outliers, method: {name: reopold, teacher: pupil}, repeats: 5}
  regulated: {<<: *pupil, method: {name: regulated_opd, teacher: expert}}
  regulated_before_rl: {<<: *pupil, method: {name: regulated_opd, teacher: pupil}, repeats: 5}
  balanced: {<<: *pupil, method: {name: uni_opd, teacher: expert, rollouts: 4, pass_rates: rates}}
  balanced_before_rl: {<<: *pupil, method: {name: uni_opd, teacher: pupil, rollouts: 4, pass_rates: rates}, repeats: 5}
  windowed: {<<: *pupil, method: {<<: *window}, training: {<<: *same_cost}}
  windowed_before_rl: {<<: *pupil, method: {<<: *window, teacher: pupil}, training: {<<: *same_cost}, repeats: 5}

  one_teacher: {<<: *both, method: {name: opd, teacher: multiplier, tokens: sampled}}
  routed: {<<: *both, method: {name: mopd, teachers: {muls: multiplier, flips: flipper}}}
  misrouted: {<<: *both, method: {name: mopd, teachers: {muls: flipper, flips: multiplier}}}
  aligned: {<<: *both, method: {<<: *aligned, aligned: [muls]}}
  misaligned: {<<: *both, method: {<<: *aligned, aligned: [flips]}}

  undebated: {<<: *pupil, method: {<<: *debate, rounds: 0}}
  debated: {<<: *pupil, method: {<<: *debate}}
  debate_ignored: {<<: *pupil, method: {<<: *debate, prompt: "ignore {debate} then {question}"}}

  from_sage: {<<: *apprentice, method: {name: opd, teacher: sage, tokens: sampled}}
  relayed: {<<: *apprentice, method: {<<: *relay}, training: {<<: *same_longer_cost}}
  relayed_never: {<<: *apprentice, method: {<<: *relay, words: [grade]}, training: {<<: *same_longer_cost}}
  cold: {<<: *apprentice, method: {<<: *cold, traces: sages_answers}, training: {<<: *budget, steps: 40}}
  cold_on_own: {<<: *apprentice, method: {<<: *cold, traces: own_answers}, training: {<<: *budget, steps: 40}}

probe: {batch_rows: 512}

# The lab's models know only the words of their task, and have never read a prompt with examples.
rivals: false
drift: false

evaluation: {temperature: 1, samples: 2, <<: *brief, max_new_tokens: 16}

claims:
  translated:
    says: A teacher with another tokenizer gives at least 80% of the gain that it gives `taught`, which shares its own
    benchmark: mixed
    beats: [speller, taught]
    control: translated_before_rl
    control_has: the teacher before RL
  covering:
    says: Covering the tokens that an unsure teacher allows beats plain distillation
    benchmark: mixed
    beats: [taught]
    control: covering_before_rl
    control_has: the teacher before RL
  relaxed:
    says: Dropping the worst token rewards, then training only where unsure, learns more at equal cost
    benchmark: mixed
    beats: [from_master]
    control: relaxed_by_pupil
    control_has: a teacher with the same habits
  regulated:
    says: Compressed token rewards learn faster
    benchmark: mixed
    beats: [taught]
    control: regulated_before_rl
    control_has: the teacher before RL
  balanced:
    says: Balanced prompts and outcomes, with a margin for right answers, learn faster
    benchmark: mixed
    beats: [taught]
    control: balanced_before_rl
    control_has: the teacher before RL
  windowed:
    says: Short prefixes teach more than whole replies, at equal total cost
    benchmark: mixed
    beats: [taught]
    control: windowed_before_rl
    control_has: the teacher before RL
  routed:
    says: Two specialists, each on its own domain, beat one
    benchmark: mixed
    beats: [one_teacher]
    control: misrouted
    control_has: the routes swapped
  aligned:
    says: Prompts from the teacher's own training pass its skill on faster
    benchmark: muls
    beats: [one_teacher]
    control: misaligned
    control_has: prompts from the other domain
  debated:
    says: Teachers that have debated teach better than the same two alone
    benchmark: mixed
    beats: [undebated]
    control: debate_ignored
    control_has: a debate that the teachers ignore
  relayed:
    says: A teacher's takeover passes on a rethink that the student seldom tries, at equal total cost
    benchmark: mixed
    beats: [from_sage]
    control: relayed_never
    control_has: a word that never triggers
  cold:
    says: Imitation first brings a distant teacher within reach, in as many steps
    benchmark: mixed
    beats: [from_sage]
    control: cold_on_own
    control_has: the student's own right answers
