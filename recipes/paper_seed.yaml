# SEED (arXiv:2607.14777) on question answering with search, at the paper's scale, for eight H100 GPUs,
# beside GRPO. It has not run at this size. docs/how-to/papers.md says which choices are ours.
format: 1
seeds: [0]
precision: bf16
gpu: h100
backend: {name: vllm, evaluation_gpus: 8}

chat:
  system: Search until you know. Then give the answer alone, between <answer> and </answer>.

shared:
  hotpotqa: &hotpotqa
    hub: RUC-NLPIR/FlashRAG_datasets
    subset: hotpotqa
    grader: exact
    environment:
      name: search
      options: {hub: BeIR/hotpotqa, subset: corpus, split: corpus}
      max_turns: 4
      max_episode_tokens: 4096
  arm: &arm
    start: student
    training:
      steps: 150
      prompts_per_step: 128
      # The authors update once for every 512 turns, which is 2 to 8 times in a step.
      updates_per_step: 4
      learning_rate: 1.0e-6
      warmup_steps: 15
      weight_decay: 0.01
      max_new_tokens: 512
      micro_batch_tokens: 8192
    compute: {processes: 8, strategy: fsdp2, activation_checkpointing: true}
  grpo: &grpo
    rollouts: 8
    kl: 0.001
    aggregation: token_mean
    relative_to: turns
    invalid_penalty: 0.01

data:
  train:
    hotpotqa: {<<: *hotpotqa}
  test:
    hotpotqa: {<<: *hotpotqa, split: dev}

models:
  student:
    hub: Qwen/Qwen2.5-3B-Instruct
    shape:
      model_type: qwen2
      vocab_size: 151936
      hidden_size: 2048
      intermediate_size: 11008
      num_hidden_layers: 36
      num_attention_heads: 16
      num_key_value_heads: 2
      max_position_embeddings: 32768
      tie_word_embeddings: true

traces:
  own_episodes: {model: student, problems: 180, samples: 8, sampling: {max_new_tokens: 512, temperature: 0.4}}

mined:
  lessons:
    kind: skills
    traces: own_episodes
    # Put the address of a server that has this model here.
    annotator:
      url: http://localhost:8000/v1
      name: GLM-5.2
      extra: {chat_template_kwargs: {enable_thinking: false}}
    analysis: {sampling: {max_new_tokens: 1024, temperature: 0}}

students:
  hindsight:
    <<: *arm
    method:
      <<: *grpo
      name: seed
      skills: lessons
      weight: 0.01
      sharpness: 5
      analyser_training:
        steps: 540  # three epochs of 180 x 8 episodes
        prompts_per_step: 8
        learning_rate: 5.0e-6
        warmup_steps: 54
        decay: cosine
        betas: [0.9, 0.95]
        weight_decay: 0.01
        micro_batch_tokens: 8192
  reinforced: {<<: *arm, method: {<<: *grpo, name: grpo}}

probe: {max_new_tokens: 512}

evaluation: {temperature: 0.4, max_new_tokens: 512}
