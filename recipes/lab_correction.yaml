# The lab for self-correction and for judges. docs/explanation/lab.md explains the task. The
# budgets were settled on validation problems.
format: 1
seeds: [0]

data:
  seed: 0
  train:
    ciphers: &ciphers {generator: ciphers, problems: 1000, grader: auto}
    # Old preferences, which no longer hold: any reply was good that had a green in it.
    old: {<<: *ciphers, problems: 1300, grader: {pattern: green}}
  test:
    ciphers: {<<: *ciphers, problems: 300}
  validation_problems: 300

shared:
  llama: &llama
    model_type: llama
    num_hidden_layers: 2
    hidden_size: 64
    intermediate_size: 128
    num_attention_heads: 4
    rope_parameters: {rope_type: default, rope_theta: 100}
    initializer_range: 0.06
    tie_word_embeddings: false
  pretraining: &pretraining
    steps: 500
    prompts_per_step: 64
    learning_rate: 3.0e-3
    warmup_steps: 30
    decay: linear
    betas: [0.9, 0.98]
    weight_decay: 0.01
    micro_batch_tokens: 4096
  brief: &brief {max_new_tokens: 10, batch_rows: 512}
  budget: &budget
    steps: 200
    flop_budget: 3.0e+9
    prompts_per_step: 4
    learning_rate: 3.0e-4
    max_new_tokens: 10
    batch_rows: 128
    micro_batch_tokens: 4096
  # For arms that take as many steps as their baseline does on its budget.
  unbudgeted: &unbudgeted {<<: *budget, steps: 30, flop_budget: null}
  pupil: &pupil {start: learner, domains: [ciphers], training: {<<: *budget}, repeats: 5}
  doubting: &doubting {<<: *pupil, start: doubter, training: {<<: *budget, max_new_tokens: 46, flop_budget: 2.4e+10}}
  reflecting: &reflecting {<<: *pupil, start: reflector, training: {<<: *budget, max_new_tokens: 24, flop_budget: 6.0e+9}}
  planning: &planning {<<: *pupil, start: planner, training: {<<: *budget, max_new_tokens: 14, flop_budget: 4.0e+9}}
  longer: &longer {<<: *pupil, training: {<<: *budget, flop_budget: 2.0e+10}}
  preferring: &preferring {<<: *pupil, training: &gentle {<<: *budget, steps: 12, flop_budget: null, prompts_per_step: 16}}
  realigning: &realigning {<<: *preferring, domains: [old]}
  checks: &checks {name: rapo, free_checks: 0, most_checks: 3}
  resubmit: &resubmit {name: webseer, rollouts: 8, feedback: wrong, overlong_buffer: 0}
  twice: &twice {name: srpo, reflections: null}
  three: &three
    blind_prompt: "check {question}"
    abstain: unsure
    arbitration_prompt: "{question} {first} {second} settle"
  book: &book {name: trimpi, reading_training: null, imitation_training: null}
  hints: &hints {reader: reader, hint_prompt: "{question} tip", prompt: "{hint} {question}"}
  stimulus: &stimulus {name: directional_stimulus, <<: *hints, replies: 2, sampling: {<<: *brief}}
  tutor: &tutor
    name: llm_tutor
    tutor: judge
    easy_prompt: "{question} {first} {second} alike"
    requirement_prompt: "{question} harder"
    met_prompt: "{response} {requirement} met"
    max_requirements: 1
    sampling: {max_new_tokens: 4}
  staged: &staged
    name: rubric_em
    judge: judge
    judge_prompt: "{question} {stage} {criterion}"
    reflection: null
  rated: &rated
    kind: refined_pairs
    traces: attempts
    model: learner
    judge: judge
    aspects: [first, second, third, fourth, fifth]
    rating_prompt: "{question} {response} {aspect}"
    feedback_prompt: "{question} {response} review"
    prompt: "{question} {draft} {feedback} rewrite"
    sampling: {<<: *brief}
  rules: &rules {name: realign, pairs: old_pairs, rules: sound, judge: judge, judge_prompt: "{question} {response} {rules}"}
  refined: &refined {name: self_refined_dpo, pairs: graded_pairs}

models:
  learner:
    config: {<<: *llama}
    corpus: {task: reviewing, lessons: [plain, tip, rewrite, retry, check, settle, book, polite]}
    warm_start: {<<: *pretraining, steps: 1500}
  judge:
    config: {<<: *llama}
    corpus: {task: reviewing, lessons: [judge, judge, judge, judge, judge, review, review, harder]}
    warm_start: {<<: *pretraining, steps: 2500}
  doubter:
    config: {<<: *llama}
    corpus: {task: reviewing, knows: 0.8, doubts: 0.6}
    warm_start: {<<: *pretraining}
  reflector:
    config: {<<: *llama}
    corpus: {task: reviewing, reflects: 0.2}
    warm_start: {<<: *pretraining, steps: 1000}
  planner:
    config: {<<: *llama}
    corpus: {task: reviewing, plans: true}
    warm_start: {<<: *pretraining}
  reader:
    config: {<<: *llama}
    corpus: {task: reviewing, lessons: [plain, hinted], knows: 1, unknown_animals: 3}
    warm_start: {<<: *pretraining}

traces:
  attempts: {model: learner, domains: [ciphers], problems: 400, samples: 8, sampling: {<<: *brief}}
  old_attempts: {model: learner, domains: [old], samples: 8, sampling: {<<: *brief}}

mined:
  graded_pairs: {kind: pairs, traces: attempts, per_problem: 1}
  old_pairs: {kind: pairs, traces: old_attempts, per_problem: 2}
  rewritten: {<<: *rated}
  rewritten_idly: {<<: *rated, feedback_prompt: "{question} {response} aside"}
  only_rated: {<<: *rated, rewrites: 0}

students:
  doubting: {<<: *doubting, method: dapo}
  decisive: {<<: *doubting, method: {<<: *checks}}
  decisive_on_all_tokens: {<<: *doubting, method: {<<: *checks, kept_share: 1}}
  decisive_at_leisure: {<<: *doubting, method: {<<: *checks, free_checks: 9, most_checks: 9}}

  plain: {<<: *pupil, method: grpo}
  ruled: {<<: *pupil, method: {<<: *book, rules: mind the book}}
  ruled_idly: {<<: *pupil, method: {<<: *book, rules: mind your step}}

  submitting: {<<: *pupil, method: {<<: *resubmit, submissions: 1}}
  resubmitting: {<<: *pupil, method: {<<: *resubmit}}
  resubmitting_longer: {<<: *pupil, method: {<<: *resubmit}, training: {<<: *unbudgeted, steps: 20}}
  resubmitting_freely: {<<: *pupil, method: {<<: *resubmit, discount: 1}}

  rewarded_once: {<<: *reflecting, method: grpo}
  reflecting: {<<: *reflecting, method: {<<: *twice}}
  reflecting_longer: {<<: *reflecting, method: {<<: *twice}, training: {<<: *unbudgeted, max_new_tokens: 24}}
  reflecting_carelessly: {<<: *reflecting, method: {<<: *twice, kept: 0, broken: 1}}

  arbitrating: {start: learner, method: {name: arbitration, <<: *three}}
  verified: {<<: *pupil, method: {name: reflect_r1, <<: *three}}
  verified_longer: {<<: *pupil, method: {name: reflect_r1, <<: *three}, training: {<<: *unbudgeted}}
  verified_last_only: {<<: *pupil, method: {name: reflect_r1, <<: *three, arbitration_only: 1}}

  hinting: {start: learner, method: {name: hinting, <<: *hints}}
  stimulating: {<<: *longer, method: {<<: *stimulus}}

  tutored: {<<: *pupil, method: {<<: *tutor}}
  tutored_longer: {<<: *pupil, method: {<<: *tutor}, training: {<<: *unbudgeted}}
  tutored_always: {<<: *pupil, method: {<<: *tutor, random_share: 1}}

  planning: {<<: *planning, method: grpo}
  staged: &by_stages {<<: *planning, method: {<<: *staged, stages: [{mark: "Plan:", criteria: [first, second, third]}, {mark: <answer>}]}}
  staged_longer: {<<: *by_stages, training: {<<: *unbudgeted, steps: 24, max_new_tokens: 14}}
  staged_idly: {<<: *planning, method: {<<: *staged, stages: [{mark: "Plan:", criteria: [tidy]}, {mark: <answer>}]}}

  rated: {<<: *preferring, method: {name: dpo, pairs: only_rated}}
  refined: {<<: *preferring, method: {name: rlrf, pairs: rewritten}}
  refined_idly: {<<: *preferring, method: {name: rlrf, pairs: rewritten_idly}}

  outdated: {<<: *realigning, method: {name: dpo, pairs: old_pairs}}
  realigned: {<<: *realigning, method: {<<: *rules}}
  realigned_evenly: {<<: *realigning, method: {<<: *rules, trusted: 0}}

  preferring: {<<: *preferring, method: {name: dpo, pairs: graded_pairs}}
  self_refined: {<<: *preferring, method: {<<: *refined, request: mind the book}}
  self_refined_idly: {<<: *preferring, method: {<<: *refined, request: mind your step}}

probe: false

# The lab's models know only the words of their task, and have never read a prompt with examples.
rivals: false
drift: false

evaluation: {temperature: 1, samples: 2, max_new_tokens: 46, batch_rows: 512}

claims:
  decisive:
    says: A reward for few checks shortens replies and loses no accuracy
    benchmark: ciphers
    beats: [doubting]
    control: decisive_at_leisure
    control_has: free checks in easy groups
  resubmitting:
    says: Further answers in training teach a better first one
    benchmark: ciphers
    beats: [submitting, plain]
    control: resubmitting_freely
    control_has: no discount
  reflecting:
    says: A reward for both answers and the layout beats one for the last answer
    benchmark: ciphers
    beats: [rewarded_once]
    control: reflecting_carelessly
    control_has: a reward for spoiling a right answer
  verified:
    says: Training all three answers beats GRPO, and the untrained strategy
    benchmark: ciphers
    beats: [plain, arbitrating]
    control: verified_last_only
    control_has: only the arbitration trained
  ruled:
    says: Replies that were written with the rules in view speed RL up
    benchmark: ciphers
    beats: [plain]
    control: ruled_idly
    control_has: unrelated rules
  stimulating:
    says: Trained hints help a frozen reader
    benchmark: ciphers
    beats: [reader, hinting]
    control: hinting
    control_has: untrained hints
  tutored:
    says: Requirements on the prompts that became too easy help on the plain task
    benchmark: ciphers
    beats: [plain]
    control: tutored_always
    control_has: a requirement on every prompt
  staged:
    says: A judge's credit for the plan speeds RL up
    benchmark: ciphers
    beats: [planning]
    control: staged_idly
    control_has: an unrelated criterion
  refined:
    says: A rewrite on feedback makes a better pair than ratings alone
    benchmark: ciphers
    beats: [rated]
    control: refined_idly
    control_has: unrelated feedback
  realigned:
    says: Old pairs can teach new rules, and weighting them helps
    benchmark: ciphers
    beats: [learner, outdated, realigned_evenly]
    control: realigned_evenly
    control_has: equal weights
  self_refined:
    says: The policy's own view of a pair's gap makes DPO learn more
    benchmark: ciphers
    beats: [preferring]
    control: self_refined_idly
    control_has: an unrelated request
