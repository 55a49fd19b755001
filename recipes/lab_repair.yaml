# The lab for repair, preferences and reflection at decoding time.
# docs/explanation/lab.md explains the task. The set-up was settled on validation problems.
format: 1
seeds: [0]

data:
  seed: 0
  train:
    hard: {chains: &hard {operators: [add, sub], shortest: 6, muls: 3, answers: last}, problems: 900}
    noise: {chains: {<<: *hard, answers: random}, problems: 300}
  test:
    hard: {chains: {<<: *hard}, problems: 400}
  validation_problems: 400

shared:
  llama: &llama
    model_type: llama
    num_hidden_layers: 2
    hidden_size: 64
    intermediate_size: 192
    num_attention_heads: 4
    rope_parameters: {rope_type: default, rope_theta: 100}
    initializer_range: 0.06
    tie_word_embeddings: false
  pretraining: &pretraining
    steps: 1500
    prompts_per_step: 48
    learning_rate: 3.0e-3
    warmup_steps: 30
    decay: linear
    betas: [0.9, 0.98]
    weight_decay: 0.01
    micro_batch_tokens: 4096
  brief: &brief {max_new_tokens: 26, batch_rows: 512}
  budget: &budget
    steps: 12
    prompts_per_step: 16
    learning_rate: 1.0e-3
    max_new_tokens: 26
    batch_rows: 128
    micro_batch_tokens: 4096
  pupil: &pupil {start: hasty, domains: [hard], training: {<<: *budget}, repeats: 6}
  gentle: &gentle {<<: *pupil, training: &slow {<<: *budget, learning_rate: 3.0e-4}}
  # Two passes over the pairs of `hasty`.
  epochs: &epochs {<<: *pupil, training: {<<: *slow, steps: 40}}
  reinforced: &reinforced {<<: *pupil, training: &equal {<<: *budget, steps: null, flop_budget: 1.5e+10}}
  healing: &healing {<<: *pupil, start: plodder, training: {<<: *budget, steps: 24}}
  repairs: &repairs
    kind: repairs
    traces: mentors_attempts
    model: mentor
    failures: 2
    continuations: 4
    shortcuts: 0.5
    thoughts: {step_ends: [""], conclusion: "Answer: {answer}"}
    sampling: {<<: *brief}
  hinted: &hinted {kind: hinted_pairs, traces: slips, model: plodder, annotator: plodder, prompt: "{hint} {question}", per_problem: 1, sampling: {<<: *brief}}
  analysis: &analysis {opening: "", sampling: {max_new_tokens: 4, batch_rows: 512}}
  patterns: &patterns
    kind: patterns
    traces: slips
    model: plodder
    problems: 60
    depth: 2
    guiding: {prompt: "{action} {question}", step_ends: [.], judge_prompt: null}
    sampling: {<<: *brief}
  bayesian: &bayesian {name: barl, rollouts: 8, beta: 20, thoughts: {step_ends: [.], conclusion: "Answer: {answer}"}}
  shown: &shown {name: sdft, prompt: "hint {solution} {question}"}

models:
  hasty:
    config: {<<: *llama}
    corpus: {task: rethinking, habit: 0.8, rethinks: 0.25, later_habit: 0.2}
    warm_start: {<<: *pretraining}
    seed: 0
  doubter:
    config: {<<: *llama}
    corpus: {task: rethinking, habit: 0.1, rethinks: 0.7, later_habit: 0.2}
    warm_start: {<<: *pretraining}
    seed: 1
  plodder:  # never thinks again, so its right answers are mostly lucky
    config: {<<: *llama}
    corpus: {task: rethinking, habit: 0.8, advised_habit: 0.4}
    warm_start: &shorter {<<: *pretraining, steps: 1000}
    seed: 0
  mentor:  # a good teacher, but for one operation
    config: {<<: *llama}
    corpus: {task: rethinking, habit: 0.1, blind_spot: mul7}
    warm_start: {<<: *shorter}
    seed: 1

traces:
  attempts: {model: hasty, domains: [hard], samples: 4, sampling: {<<: *brief}}
  slips: {model: plodder, domains: [hard], sampling: {<<: *brief}}
  more_slips: {model: plodder, domains: [hard], samples: 3, sampling: {<<: *brief}}
  mentors_attempts: {model: mentor, domains: [hard], problems: 200, samples: 30, sampling: {<<: *brief}}
  chance_attempts: {model: hasty, domains: [noise], samples: 4, sampling: {<<: *brief}}
  doubts: {model: doubter, domains: [hard], problems: 400, sampling: {<<: *brief}}

mined:
  repaired: {<<: *repairs, hint_prompt: "hint {answer} {question}"}
  barely_filtered: {<<: *repairs, hint_prompt: "hint {answer} {question}", shortcuts: 0.2}
  resampled: {<<: *repairs, hint_prompt: "{question}"}
  graded_pairs: {kind: pairs, traces: attempts, per_problem: 1}
  lucky_pairs: {kind: pairs, traces: more_slips, per_problem: 1}
  advised_pairs: {<<: *hinted, analysis: {<<: *analysis, failure: "{question} {attempt} critique"}}
  misadvised_pairs: {<<: *hinted, analysis: {<<: *analysis, failure: "{question} {attempt} aside"}}
  library: {<<: *patterns, actions: [mind each mul, mind each add]}
  idle_library: {<<: *patterns, actions: [mind each add]}
  calm: {kind: steering, traces: doubts, model: doubter, layer: 2, step_ends: [.]}
  phases: &phases {kind: regimes, traces: attempts, model: hasty, layer: 2, step_ends: [""], regimes: 8, dimensions: 16}
  chance_phases: {<<: *phases, traces: chance_attempts}

students:
  imitating: {<<: *pupil, method: {name: sft, demonstrations: attempts}}
  # With two more steps, it spends as much as `healed`.
  mentored: {<<: *healing, method: {name: sft, demonstrations: mentors_attempts}, training: {<<: *slow, steps: 26}}
  healed: {<<: *healing, method: {name: heal, repairs: repaired}}
  healed_with_shortcuts: {<<: *healing, method: {name: heal, repairs: barely_filtered}}
  healed_unhinted: {<<: *healing, method: {name: heal, repairs: resampled}}

  copying: {<<: *gentle, method: sft}
  self_taught: {<<: *pupil, method: {<<: *shown}}
  self_taught_on_noise: {<<: *pupil, method: {<<: *shown}, domains: [noise]}

  preferring: {<<: *gentle, method: {name: dpo, pairs: graded_pairs}}
  # As many replies in a step as `preferring` has in its 16 pairs.
  labelled: {<<: *gentle, method: {name: kto, pairs: graded_pairs}, training: {<<: *slow, prompts_per_step: 32}}

  # With so high a beta, DPO has slowed down after two passes. With the default, it has collapsed.
  preferring_longer: {<<: *epochs, method: {name: dpo, pairs: graded_pairs, beta: 2}, training: {<<: *slow, steps: 80}}
  preferring_best: {<<: *epochs, method: {name: dpo, pairs: graded_pairs, beta: 0.5}}
  guided: {<<: *epochs, method: {name: pre_dpo, pairs: graded_pairs, beta: 2}}
  guided_by_start: {<<: *epochs, method: {name: pre_dpo, pairs: graded_pairs, beta: 2, guide_training: {steps: 1, learning_rate: 1.0e-12}}}

  lucky: {<<: *epochs, start: plodder, method: {name: dpo, pairs: lucky_pairs, beta: 0.5}}
  advised: {<<: *epochs, start: plodder, method: {name: rpo, pairs: advised_pairs, beta: 0.5}}
  misadvised: {<<: *epochs, start: plodder, method: {name: rpo, pairs: misadvised_pairs, beta: 0.5}}

  unguided: {<<: *reinforced, start: plodder, method: dr_grpo}
  unguided_briefly: {<<: *pupil, start: plodder, method: dr_grpo, training: {<<: *budget, steps: 13}}
  patterned: {<<: *reinforced, start: plodder, method: {name: tapo, patterns: library, rollouts: 8}}
  patterned_idly: {<<: *reinforced, start: plodder, method: {name: tapo, patterns: idle_library, rollouts: 8}}

  plain: {<<: *reinforced, method: grpo}
  plain_briefly: {<<: *pupil, method: grpo, training: {<<: *budget, steps: 7, learning_rate: 2.0e-3}}
  bayesian: &valued {<<: *reinforced, method: {<<: *bayesian}, training: {<<: *equal, learning_rate: 2.0e-3}}
  bayesian_on_noise: {<<: *valued, domains: [noise], repeats: 5}

  waved: {start: hasty, method: {name: cyclic_reflex, period: 40}}
  waved_back: {start: hasty, method: {name: cyclic_reflex, period: 40, amplitude: -5}}
  steered: {start: doubter, method: {name: seal, steering: calm}}
  steered_back: {start: doubter, method: {name: seal, steering: calm, strength: -1}}
  turned: {start: doubter, method: {name: mid_steer, steering: calm}}
  turned_back: {start: doubter, method: {name: mid_steer, steering: calm, strength: -1}}
  stopped: {start: doubter, method: early_stop}
  stopped_late: {start: doubter, method: {name: early_stop, max_candidates: 3}}

  voted: {start: hasty, method: {name: majority_vote, samples: 6, temperature: 1}}
  pruned: {start: hasty, method: &pruning {name: regime_pruning, regimes: phases, prefix_tokens: 8, temperature: 1}}
  pruned_by_chance: {start: hasty, method: {<<: *pruning, regimes: chance_phases}}

probe: {batch_rows: 512}

# The lab's models know only the words of their task, and have never read a prompt with examples.
rivals: false
drift: false

evaluation: {temperature: 1, samples: 2, <<: *brief}

claims:
  healed:
    says: Hinted and repaired traces teach more than the right ones that came unaided, once shortcuts are dropped
    benchmark: hard
    beats: [mentored, healed_with_shortcuts]
    control: healed_unhinted
    control_has: no hint
  self_taught:
    says: A copy of the model that is shown the answer teaches more than imitating that answer
    benchmark: hard
    beats: [copying, hasty]
    control: self_taught_on_noise
    control_has: random answers
  preferring:
    says: Pairs of a right and a wrong reply can be learnt from
    benchmark: hard
    beats: [hasty]
    control: imitating
    control_has: the right replies alone
  labelled:
    says: The replies of those pairs can be learnt from one by one, as good or bad
    benchmark: hard
    beats: [hasty, preferring]
    control: imitating
    control_has: the right replies alone
  guided:
    says: A reference that has seen the pairs beats as many more steps of DPO, and DPO at its best
    benchmark: hard
    beats: [preferring_longer, preferring_best]
    control: guided_by_start
    control_has: an untrained guide
  advised:
    says: A reply written with a critic's hint makes a better pair than a lucky one
    benchmark: hard
    beats: [lucky]
    control: misadvised
    control_has: an unrelated hint
  patterned:
    says: Rollouts along patterns found by search speed RL up, at equal cost and in as many steps
    benchmark: hard
    beats: [unguided, unguided_briefly]
    control: patterned_idly
    control_has: only an unrelated action
  bayesian:
    says: Valuing each step under several answers beats the outcome alone, at equal cost and in as many steps
    benchmark: hard
    beats: [plain, plain_briefly, hasty]
    control: bayesian_on_noise
    control_has: random answers
  waved:
    says: A wave that peaks after the first answer makes a hasty model think again
    benchmark: hard
    beats: [hasty]
    control: waved_back
    control_has: the wave upside down
  steered:
    says: Steering away from reflection saves tokens and loses no accuracy
    benchmark: hard
    beats: [doubter]
    control: steered_back
    control_has: the vector reversed
  turned:
    says: Steering in proportion to a state's reflection does as well as a fixed vector
    benchmark: hard
    beats: [doubter, steered]
    control: turned_back
    control_has: the vector reversed
  stopped:
    says: Stopping at the first answer saves tokens and loses no accuracy
    benchmark: hard
    beats: [doubter]
    control: stopped_late
    control_has: a budget that is never reached
  pruned:
    says: Finishing the promising half of eight beginnings beats a vote of six whole replies
    benchmark: hard
    beats: [voted, hasty]
    control: pruned_by_chance
    control_has: regimes rated by random answers
