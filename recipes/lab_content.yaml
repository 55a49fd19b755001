# The lab for content: a failure or a skill can help only by what it says about this question.
# docs/explanation/lab.md explains the task. The set-up was settled on validation problems.
format: 1
seeds: [0]

data:
  seed: 0
  train:
    ciphers: {generator: ciphers, problems: 1200}
  test:
    ciphers: {generator: ciphers, problems: 400}
  validation_problems: 400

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
    steps: 1000
    prompts_per_step: 64
    learning_rate: 3.0e-3
    warmup_steps: 30
    decay: linear
    betas: [0.9, 0.98]
    weight_decay: 0.01
    micro_batch_tokens: 4096
  brief: &brief {max_new_tokens: 6, batch_rows: 512}
  budget: &budget
    steps: 30
    prompts_per_step: 16
    learning_rate: 1.0e-3
    max_new_tokens: 6
    batch_rows: 128
    micro_batch_tokens: 4096
  sparse: &sparse {start: guesser, training: {<<: *budget}, repeats: 10}
  # What `reflective` spends. A tied group is not trained on, so `plain` spends less.
  same_cost: &same_cost {<<: *sparse, training: {<<: *budget, steps: null, flop_budget: 7.0e+9}}
  reflection: &reflection {name: reflect_rl, prompt: "draft {attempt} fix {question}"}
  hindsight: &hindsight {name: seed, skills: lessons, prompt: "{skill} {question}", weight: 0.1, kl: 0, analyser_training: null}
  failures: &failures {kind: golden_negatives, traces: expert_attempts, needs_working: false}

models:
  guesser:
    config: {<<: *llama}
    corpus: {task: ciphers, knows: 0.1}
    warm_start: {<<: *pretraining}
    seed: 0
  expert:
    config: {<<: *llama}
    corpus: {task: ciphers, knows: 0.9}
    warm_start: {<<: *pretraining, steps: 300}
    seed: 1

traces:
  expert_attempts: {model: expert, samples: 12, sampling: {<<: *brief}}
  own_episodes: {model: guesser, sampling: {<<: *brief}}

mined:
  failures: {<<: *failures}
  others_failures: {<<: *failures, shuffled: true}
  lessons:
    kind: skills
    traces: own_episodes
    annotator: guesser
    analysis: {opening: "", sampling: {max_new_tokens: 4, batch_rows: 128}, success: &review "{question} {attempt} review", failure: *review}

students:
  plain: {<<: *sparse, method: grpo}
  plain_longer: {<<: *same_cost, method: grpo}
  reflective: {<<: *sparse, method: {<<: *reflection, negatives: failures}}
  reflective_on_others: {<<: *sparse, method: {<<: *reflection, negatives: others_failures}}
  hindsight: {<<: *sparse, method: {<<: *hindsight}}
  hindsight_on_others: {<<: *sparse, method: {<<: *hindsight, shuffled: true}}
  hindsight_briefly: {<<: *same_cost, method: {<<: *hindsight}}
  hindsight_briefly_on_others: {<<: *same_cost, method: {<<: *hindsight, shuffled: true}}

probe: {batch_rows: 512}

# The lab's models know only the words of their task, and have never read a prompt with examples.
rivals: false
drift: false

evaluation: {temperature: 1, samples: 2, <<: *brief}

claims:
  reflective:
    says: What an expert's failure says about this question gets RL going, in as many steps and at equal cost
    benchmark: ciphers
    beats: [plain, plain_longer, reflective_on_others]
    control: reflective_on_others
    control_has: another question's failure
  hindsight:
    says: What a skill says about this episode gets RL going, in as many steps
    benchmark: ciphers
    beats: [plain, hindsight_on_others]
    control: hindsight_on_others
    control_has: another question's skill
  hindsight_briefly:
    says: The same, at equal cost
    benchmark: ciphers
    beats: [plain_longer]
    control: hindsight_briefly_on_others
    control_has: another question's skill
