# ReflectRL (arXiv:2608.03972) at the paper's scale, for eight H100 GPUs: on GRPO and on OPD, each
# beside its host. It has not run at this size. docs/how-to/papers.md says which choices are ours.
format: 1
seeds: [0]
precision: bf16
gpu: h100
backend: {name: vllm, evaluation_gpus: 8}

chat:
  system: Work the problem out, and put the final answer in \boxed{}.

shared:
  openr1: &openr1 {hub: open-r1/OpenR1-Math-220k, subset: all}
  qwen2: &qwen2 {model_type: qwen2, max_position_embeddings: 32768}
  training: &training
    steps: 500
    prompts_per_step: 128
    updates_per_step: 2
    learning_rate: 1.0e-6
    max_new_tokens: 2048
    micro_batch_tokens: 8192
  arm: &arm
    start: student
    negatives: failures  # every arm trains on the problems that have a failure
    training: {<<: *training}
    compute: {processes: 8, strategy: fsdp2, activation_checkpointing: true}
  grpo: &grpo {name: grpo, rollouts: 8, aggregation: token_mean, entropy_bonus: 0.001}
  opd: &opd {name: opd, teacher: larger, rollouts: 1}
  distilling: &distilling
    <<: *arm
    training: {<<: *training, prompts_per_step: 1024, updates_per_step: 1}

data:
  train:
    openr1: {<<: *openr1}
  test:
    math500: {hub: HuggingFaceH4/MATH-500}
    aime24: {hub: HuggingFaceH4/aime_2024, split: train}
    aime25: {hub: MathArena/aime_2025, split: train}

models:
  student:
    hub: Qwen/Qwen2.5-3B-Instruct
    shape:
      <<: *qwen2
      vocab_size: 151936
      hidden_size: 2048
      intermediate_size: 11008
      num_hidden_layers: 36
      num_attention_heads: 16
      num_key_value_heads: 2
      tie_word_embeddings: true
  larger:
    hub: Qwen/Qwen2.5-7B-Instruct
    shape:
      <<: *qwen2
      vocab_size: 152064
      hidden_size: 3584
      intermediate_size: 18944
      num_hidden_layers: 28
      num_attention_heads: 28
      num_key_value_heads: 4

traces:
  r1_attempts: {<<: *openr1}

mined:
  failures: {kind: golden_negatives, traces: r1_attempts, with_thinking: false}

students:
  reflective: {<<: *arm, method: {name: reflect_rl, negatives: failures, host: {<<: *grpo}}}
  reinforced: {<<: *arm, method: {<<: *grpo}}
  reflective_opd: {<<: *distilling, method: {name: reflect_rl, negatives: failures, host: {<<: *opd}}}
  copied: {<<: *distilling, method: {<<: *opd}}

probe: {max_new_tokens: 2048}

evaluation: {temperature: 0.6, samples: 8, max_new_tokens: 4096}
