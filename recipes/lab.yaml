# The lab: tiny models, pre-trained here with planted effects, test each method's claim.
# docs/explanation/lab.md explains the task. The set-up was settled on validation problems.
format: 1
seeds: [0]

data:
  seed: 0
  train:
    mixed: {chains: {}, problems: 1500}
    no_flip: {chains: {operators: [add, sub, mul]}, problems: 1500}
    hard: {chains: &hard {operators: [add, sub], shortest: 6, muls: 4}, problems: 600}
    noise: {chains: {<<: *hard, answers: random}, problems: 600}
  test:
    mixed: {chains: {}, problems: 400}
    hard: {chains: {<<: *hard}, problems: 400}
  validation_problems: 400

shared:
  llama: &llama
    model_type: llama
    num_attention_heads: 4
    rope_parameters: {rope_type: default, rope_theta: 100}
    initializer_range: 0.06
    tie_word_embeddings: false
  pretraining: &pretraining
    steps: 1000
    prompts_per_step: 64
    learning_rate: 3.0e-3
    warmup_steps: 30
    decay: linear
    betas: [0.9, 0.98]
    weight_decay: 0.01
    micro_batch_tokens: 4096
  budget: &budget
    steps: 60
    prompts_per_step: 16
    learning_rate: 3.0e-4
    max_new_tokens: 8
    batch_rows: 128
    micro_batch_tokens: 4096
  # A weak teacher has learnt to multiply. Can a student that also knows `flip` learn it from there?
  transfer: &transfer
    start: strong
    domains: [mixed]
    training: {<<: *budget, steps: 90}
    repeats: 5
    validation: {every_steps: 15}
  # The weak model hardly ever gets a hard chain right. What gets it going?
  sparse: &sparse
    start: weak
    domains: [hard]
    training: &brief {<<: *budget, steps: 20, learning_rate: 1.0e-3}
    repeats: 10
    validation: {every_steps: 5}
  reflection: &reflection {name: reflect_rl, prompt: "draft {attempt} fix {question}"}
  hindsight: &hindsight
    name: seed
    prompt: "{skill} {question}"
    weight: 0.1
    analyser_training: {<<: *budget, steps: 2}
  analysis: &analysis {opening: "", sampling: {max_new_tokens: 4, batch_rows: 128}}
  # Four rounds of four prompts are at most GRPO's sixteen.
  dynamic: &dynamic
    <<: *sparse
    method: {name: dapo, max_rounds: 4, overlong_buffer: 0}
    training: {<<: *brief, prompts_per_step: 4}

models:
  weak:
    config: {<<: *llama, num_hidden_layers: 2, hidden_size: 64, intermediate_size: 192}
    corpus: {task: chains, habit: 0.8, operators: [add, sub, mul]}
    warm_start: {<<: *pretraining}
    seed: 0
  strong:
    config: {<<: *llama, num_hidden_layers: 3, hidden_size: 96, intermediate_size: 256}
    corpus: {task: chains, habit: 0.7}
    warm_start: {<<: *pretraining}
    seed: 1

teachers:
  tutor: {start: weak, domains: [no_flip], method: grpo, training: {<<: *budget}, seed: 0}
  expert: {start: strong, domains: [mixed], method: grpo, training: {<<: *budget}, seed: 0}
  muddled: {start: weak, domains: [noise], method: sft, training: {<<: *budget}, seed: 0}
  idle: {before: weak, after: weak}

traces:
  expert_attempts:
    model: expert
    domains: [hard]
    samples: 32
    sampling: {max_new_tokens: 8, batch_rows: 512}
  own_episodes:
    model: weak
    domains: [hard]
    sampling: {max_new_tokens: 8, batch_rows: 512}

mined:
  failures: {kind: golden_negatives, traces: expert_attempts, needs_working: false}
  others_failures: {kind: golden_negatives, traces: expert_attempts, needs_working: false, shuffled: true}
  lessons:
    kind: skills
    traces: own_episodes
    annotator: strong
    analysis: {<<: *analysis, success: "{question} {attempt} right", failure: "{question} {attempt} wrong"}
  asides:
    kind: skills
    traces: own_episodes
    annotator: strong
    analysis: {<<: *analysis, success: "{question} {attempt} aside", failure: "{question} {attempt} aside"}

students:
  direct: {<<: *transfer, method: {name: direct_opd, teacher: tutor}}
  direct_swapped: {<<: *transfer, method: {name: direct_opd, teacher: tutor, swapped: true}}
  direct_idle: {<<: *transfer, method: {name: direct_opd, teacher: idle}}
  direct_muddled: {<<: *transfer, method: {name: direct_opd, teacher: muddled}}
  shifted: {<<: *transfer, method: {name: w2s_opd, contrasts: [{teacher: tutor}]}}
  shifted_swapped: {<<: *transfer, method: {name: w2s_opd, contrasts: [{teacher: tutor, alpha: -1}]}}
  shifted_muddled: {<<: *transfer, method: {name: w2s_opd, contrasts: [{teacher: muddled}]}}
  copied: {<<: *transfer, method: {name: opd, teacher: tutor}}
  copied_best: {<<: *transfer, method: {name: opd, teacher: tutor}, validation: {every_steps: 15, keep: best}}
  copied_untrained: {<<: *transfer, method: {name: opd, teacher: weak}}
  rewarded: {<<: *transfer, method: {name: grpo, rollouts: 4}}

  plain: {<<: *sparse, method: grpo}
  plain_longer: {<<: *sparse, method: grpo, training: {<<: *brief, steps: 60}}
  plain_on_noise: {<<: *sparse, method: grpo, domains: [noise], repeats: 5}
  dynamic: {<<: *dynamic}
  dynamic_on_noise: {<<: *dynamic, domains: [noise], repeats: 5}
  taught: {<<: *sparse, method: {name: opd, teacher: expert, rollouts: 8}}
  taught_before_rl: {<<: *sparse, method: {name: opd, teacher: strong, rollouts: 8}, repeats: 5}
  imitating: {<<: *sparse, method: {name: sft, demonstrations: expert_attempts}}
  imitating_noise: {<<: *sparse, method: sft, domains: [noise], repeats: 5}
  reflective: {<<: *sparse, method: {<<: *reflection, negatives: failures}}
  reflective_on_others: {<<: *sparse, method: {<<: *reflection, negatives: others_failures}}
  hindsight: {<<: *sparse, method: {<<: *hindsight, skills: lessons}}
  hindsight_on_asides: {<<: *sparse, method: {<<: *hindsight, skills: asides}}

probe: {batch_rows: 512}

# The lab's models know only the words of their task, and have never read a prompt with examples.
rivals: false
drift: false

# Sampled: greedy replies follow the habit from the start, so they could show no harm.
evaluation: {temperature: 1, samples: 4, max_new_tokens: 8, batch_rows: 512}

claims:
  direct:
    says: What RL changed in a weak teacher lifts a student above that teacher, and above copying it
    benchmark: mixed
    beats: [strong, tutor, copied]
    control: direct_swapped
    control_has: the pair swapped
  shifted:
    says: The same, with the student's shifted start as its target
    benchmark: mixed
    beats: [strong, tutor, copied]
    control: shifted_swapped
    control_has: the pair swapped
  reflective:
    says: An expert's failures speed RL up, and the gain stays on direct prompts
    benchmark: hard
    beats: [plain]
    control: reflective_on_others
    control_has: another question's failure
  hindsight:
    says: Skills that the policy writes about its episodes speed RL up, on direct prompts
    benchmark: hard
    beats: [plain]
    control: hindsight_on_asides
    control_has: an unrelated skill
  plain:
    says: Rare rewards are enough to learn from
    benchmark: hard
    beats: [weak]
    control: plain_on_noise
    control_has: random answers
  dynamic:
    says: Leaving out tied groups beats GRPO, with no more rollouts
    benchmark: hard
    beats: [plain]
    control: dynamic_on_noise
    control_has: random answers
  taught:
    says: A teacher's signal on every token beats the reward alone
    benchmark: hard
    beats: [plain]
    control: taught_before_rl
    control_has: the teacher before RL
  imitating:
    says: An expert's right attempts can be learnt by imitation
    benchmark: hard
    beats: [weak]
    control: imitating_noise
    control_has: random answers
