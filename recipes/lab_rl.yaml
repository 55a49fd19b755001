# The lab for RL baselines, and for the methods that add a teacher to RL.
# docs/explanation/lab.md explains the task. The set-up was settled on validation problems.
format: 1
seeds: [0]

data:
  seed: 0
  train:
    mixed: {chains: {}, problems: 1500}
    muls: {chains: {operators: [add, sub, mul]}, problems: 750}
    flips: {chains: {operators: [add, sub, flip]}, problems: 750}
    hard: {chains: &hard {operators: [add, sub], shortest: 6, muls: 4}, problems: 750}
    noise: {chains: {answers: random}, problems: 750}
  test:
    mixed: {chains: {}, problems: 400}
    hard: {chains: {<<: *hard}, problems: 200}
  validation_problems: 800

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
  noisy: &noisy {<<: *pupil, domains: [noise], repeats: 5}
  # No more than `plain` spends, with the pilots counted.
  same_cost: &same_cost {<<: *budget, steps: 60, prompts_per_step: 8, token_budget: 20000}
  # With one update a batch, the gradients of GSPO and CISPO are GRPO's.
  stale: &stale {<<: *budget, updates_per_step: 4}
  # What `stale` spends on GRPO. Each of the two has its best of four clips.
  stale_cost: &stale_cost {<<: *stale, steps: null, flop_budget: 3.1e+9}
  sequence: &sequence {name: gspo, clip_low: 0.03, clip_high: 0.04}
  # With the baseline's group size and average, so that only the method's own idea differs.
  weighted: &weighted {name: cispo, aggregation: sequence_mean}
  likelihood: &likelihood {name: maxrl, rollouts: 8, aggregation: sequence_mean}
  pilot: &pilot {name: pilot_commit, pilots: 4, rollouts: 4}
  verbal: &verbal {name: ovd, grade_prompt: "{question} {attempt} grade", grade_opening: "", threshold: 4}
  # The pupil hardly ever gets a hard chain right, and the sage gets half of them.
  sparse: &sparse {start: pupil, domains: [hard], training: {<<: *budget, steps: null, flop_budget: 1.7e+10}, repeats: 6}
  guided: &guided {name: tgpo, weight: 0.002, weight_decrement: 0.00025}
  branches: &branches {name: copd, branches: [muls, flips], rl_steps: 3, opd_steps: 2}
  branching: &branching {start: pupil, training: {<<: *budget, steps: 10}, repeats: 10}
  distil: &distil {method: {name: opd, teacher: expert, tokens: sampled}, training: {<<: *budget, steps: 4}}
  phased: &phased {start: pupil, domains: [mixed], repeats: 10}
  then: &then {<<: *budget, steps: 8}

models:
  pupil:
    config: {<<: *llama, num_hidden_layers: 2, hidden_size: 64, intermediate_size: 192}
    corpus: {task: tutoring, habit: 0.8, rethinks: 0.01}
    warm_start: {<<: *pretraining}
    seed: 0
  sage:
    config: {<<: *llama, num_hidden_layers: 3, hidden_size: 96, intermediate_size: 256}
    corpus: {task: tutoring, habit: 0.15, examiner: true}
    warm_start: {<<: *pretraining}
    seed: 1

teachers:
  expert: &expert
    start: pupil
    domains: [mixed]
    method: grpo
    training: {<<: *budget, steps: 80, learning_rate: 5.0e-4}
    seed: 0

traces:
  experts_answers: {model: expert, domains: [mixed], sampling: {<<: *brief}}

students:
  plain: {<<: *pupil, method: grpo}
  unscaled: {<<: *pupil, method: dr_grpo}
  unscaled_on_noise: {<<: *noisy, method: dr_grpo}
  left_out: {<<: *pupil, method: rloo}
  left_out_on_noise: {<<: *noisy, method: rloo}
  plain_stale: {<<: *pupil, method: grpo, training: {<<: *stale}}
  by_token: {<<: *pupil, method: {name: grpo, clip_low: 0.1, clip_high: 0.1}, training: {<<: *stale_cost}}
  by_sequence: {<<: *pupil, method: {<<: *sequence}, training: {<<: *stale_cost}}
  by_sequence_on_noise: {<<: *noisy, method: {<<: *sequence}, training: {<<: *stale_cost}}
  weighted: {<<: *pupil, method: {<<: *weighted}, training: {<<: *stale}}
  weighted_on_noise: {<<: *noisy, method: {<<: *weighted}, training: {<<: *stale}}
  by_rarity: {<<: *pupil, method: {<<: *likelihood}}
  by_rarity_on_noise: {<<: *noisy, method: {<<: *likelihood}}
  piloted: {<<: *pupil, method: {<<: *pilot}, training: {<<: *same_cost}}
  piloted_on_noise: {<<: *noisy, method: {<<: *pilot}, training: {<<: *same_cost}}

  joined: {<<: *pupil, method: {name: luffy, demonstrations: experts_answers}}
  joined_on_noise: {<<: *noisy, method: luffy}
  pointed: {<<: *pupil, method: {<<: *guided, teacher: expert}}
  pointed_before_rl: {<<: *pupil, method: {<<: *guided, teacher: pupil}, repeats: 5}
  credited: {<<: *pupil, method: {name: distilled_rl, teacher: expert}}
  credited_before_rl: {<<: *pupil, method: {name: distilled_rl, teacher: pupil}, repeats: 5}
  alone: {<<: *sparse, method: grpo}
  alone_briefly: {<<: *sparse, method: grpo, training: {<<: *budget, steps: 15}}
  verbal: {<<: *sparse, method: {<<: *verbal, teacher: sage}}
  verbal_from_itself: {<<: *sparse, method: {<<: *verbal, teacher: pupil}}

  merged: {<<: *branching, method: {<<: *branches, rl_steps: 10, opd_steps: 0}}
  coevolved: {<<: *branching, method: {<<: *branches}}
  coevolved_with_noise: {<<: *branching, method: {<<: *branches, branches: [muls, noise]}, repeats: 5}

  switched: {<<: *phased, phases: [{<<: *distil}, {method: grpo, training: {<<: *then}}]}
  smoothed:
    <<: *phased
    phases: [{<<: *distil}, {method: {name: loss_smoothing, transition_end: 0.5}, training: {<<: *then}}]
  smoothed_before_rl:
    <<: *phased
    phases:
      - {<<: *distil}
      - method: {name: loss_smoothing, transition_end: 0.5, fades_out: {name: opd, teacher: pupil, tokens: sampled}}
        training: {<<: *then}

probe: {batch_rows: 512}

# The lab's models know only the words of their task, and have never read a prompt with examples.
rivals: false
drift: false

evaluation: {temperature: 1, samples: 2, <<: *brief}

claims:
  unscaled:
    says: Advantages that are not rescaled learn faster than GRPO
    benchmark: mixed
    beats: [plain, pupil]
    control: unscaled_on_noise
    control_has: random answers
  left_out:
    says: A leave-one-out baseline on whole replies learns faster than GRPO
    benchmark: mixed
    beats: [plain, pupil]
    control: left_out_on_noise
    control_has: random answers
  by_sequence:
    says: With four updates a batch, one ratio for a reply beats one for each token, at equal cost
    benchmark: mixed
    beats: [by_token, pupil]
    control: by_sequence_on_noise
    control_has: random answers
  weighted:
    says: With four updates a batch, clipping a token's weight beats dropping its gradient
    benchmark: mixed
    beats: [plain_stale, pupil]
    control: weighted_on_noise
    control_has: random answers
  by_rarity:
    says: Counting a rare success for more learns faster than GRPO
    benchmark: mixed
    beats: [plain, pupil]
    control: by_rarity_on_noise
    control_has: random answers
  piloted:
    says: Rollouts spent on prompts of middling difficulty teach more, at equal total cost
    benchmark: mixed
    beats: [plain]
    control: piloted_on_noise
    control_has: random answers
  joined:
    says: An expert's answer in place of one rollout speeds RL up
    benchmark: mixed
    beats: [plain]
    control: joined_on_noise
    control_has: random answers
  pointed:
    says: A pull towards the teacher's best token speeds RL up
    benchmark: mixed
    beats: [plain]
    control: pointed_before_rl
    control_has: the teacher before RL
  credited:
    says: Moving a good reply's credit to the teacher's tokens speeds RL up
    benchmark: mixed
    beats: [plain]
    control: credited_before_rl
    control_has: the teacher before RL
  verbal:
    says: A text-only teacher's answers in place of poor replies speed RL up, at equal cost and in as many steps
    benchmark: hard
    beats: [alone, alone_briefly]
    control: verbal_from_itself
    control_has: the student as its own teacher
  coevolved:
    says: Experts that teach each other merge better than experts trained apart
    benchmark: mixed
    beats: [merged]
    control: coevolved_with_noise
    control_has: one expert on random answers
  smoothed:
    says: A gradual hand-over from distillation to RL beats a switch
    benchmark: mixed
    beats: [switched]
    control: smoothed_before_rl
    control_has: the teacher before RL
