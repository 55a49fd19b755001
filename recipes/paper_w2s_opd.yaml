# W2S-OPD (arXiv:2607.26246) at the paper's scale, for eight H100 GPUs: its three contrasts, beside
# plain OPD. It has not run at this size. docs/how-to/papers.md says which choices are ours.
format: 1
seeds: [0]
precision: bf16
gpu: h100
backend: {name: vllm, evaluation_gpus: 8}

chat:
  system: Work the problem out, and put the final answer in \boxed{}.
  template_options: {enable_thinking: false}

shared:
  qwen3: &qwen3
    model_type: qwen3
    vocab_size: 151936
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 40960
    tie_word_embeddings: true
  training: &training
    steps: 100
    prompts_per_step: 128
    learning_rate: 1.0e-6
    max_new_tokens: 4096
    micro_batch_tokens: 8192
  compute: &compute {processes: 8, strategy: fsdp2, activation_checkpointing: true}
  arm: &arm
    start: student
    training: {<<: *training}
    compute: {<<: *compute, frozen_views: offload}
  w2s: &w2s {name: w2s_opd, top_k: 32}

data:
  train:
    deepmath: {hub: zwhe99/DeepMath-103K, columns: {question: question, answer: final_answer}}
  test:
    aime24: {hub: HuggingFaceH4/aime_2024, split: train}
    aime25: {hub: MathArena/aime_2025, split: train}
    hmmt_feb25: {hub: MathArena/hmmt_feb_2025, split: train}
    hmmt_nov25: {hub: MathArena/hmmt_nov_2025, split: train}

models:
  student:
    hub: Qwen/Qwen3-8B
    shape: {<<: *qwen3, hidden_size: 4096, intermediate_size: 12288, tie_word_embeddings: false}
  medium:
    hub: Qwen/Qwen3-4B
    shape: {<<: *qwen3, hidden_size: 2560, intermediate_size: 9728}
  small:
    hub: Qwen/Qwen3-0.6B
    shape:
      <<: *qwen3
      hidden_size: 1024
      intermediate_size: 3072
      num_hidden_layers: 28
      num_attention_heads: 16

teachers:
  expert:
    start: medium
    method: {name: grpo, rollouts: 8}
    training: {<<: *training, steps: 300}
    compute: {<<: *compute}
  scale: {before: small, after: medium}

students:
  by_rl: {<<: *arm, method: {<<: *w2s, contrasts: [{teacher: expert, alpha: 1.0}]}}
  by_scale: {<<: *arm, method: {<<: *w2s, contrasts: [{teacher: scale, alpha: 1.0}]}}
  by_hint: {<<: *arm, method: {<<: *w2s, contrasts: [{hinted: medium, alpha: 1.0}]}}
  copied: {<<: *arm, method: {name: opd, teacher: expert, tokens: top_k, top_k: 32, top_k_of: teacher}}

probe: {max_new_tokens: 4096, batch_rows: 16}

evaluation: {temperature: 1.0, samples: 32, max_new_tokens: 30720}
