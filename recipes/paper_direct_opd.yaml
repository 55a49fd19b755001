# Direct-OPD (arXiv:2607.05394) at the paper's scale, for eight H100 GPUs, beside plain OPD from the
# same teacher. It has not run at this size. docs/how-to/papers.md says which choices are ours.
format: 1
seeds: [0]
precision: bf16
gpu: h100
backend: {name: vllm, evaluation_gpus: 8}

chat:
  system: 'Work the problem out. End with a line that has only "Answer:" and your answer.'

shared:
  r1_distill: &r1_distill
    model_type: qwen2
    vocab_size: 151936
    hidden_size: 1536
    intermediate_size: 8960
    num_hidden_layers: 28
    num_attention_heads: 12
    num_key_value_heads: 2
    max_position_embeddings: 131072
  arm: &arm
    start: student
    training:
      steps: 300
      prompts_per_step: 128
      learning_rate: 1.0e-6
      weight_decay: 0.01
      max_new_tokens: 2048
      micro_batch_tokens: 8192
    compute: {processes: 8, strategy: fsdp2, activation_checkpointing: true}

data:
  train:
    skywork: {hub: Skywork/Skywork-OR1-RL-Data, split: math}
  test:
    aime24: {hub: HuggingFaceH4/aime_2024, split: train}
    aime25: {hub: MathArena/aime_2025, split: train}
    hmmt_feb25: {hub: MathArena/hmmt_feb_2025, split: train}

models:
  student:
    hub: Qwen/Qwen3-1.7B
    shape:
      model_type: qwen3
      vocab_size: 151936
      hidden_size: 2048
      intermediate_size: 6144
      num_hidden_layers: 28
      num_attention_heads: 16
      num_key_value_heads: 8
      head_dim: 128
      max_position_embeddings: 40960
      tie_word_embeddings: true
  before_rl: {hub: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B, shape: {<<: *r1_distill}}
  after_rl: {hub: hbx/JustRL-DeepSeek-1.5B, shape: {<<: *r1_distill}}

teachers:
  weak: {before: before_rl, after: after_rl}

students:
  direct: {<<: *arm, method: {name: direct_opd, teacher: weak, rollouts: 4, top_k: 16}}
  copied: {<<: *arm, method: {name: opd, teacher: weak, rollouts: 4, tokens: top_k, top_k: 16}}

probe: {max_new_tokens: 2048}

evaluation: {temperature: 0.7, top_p: 0.95, samples: 32, max_new_tokens: 32768}
