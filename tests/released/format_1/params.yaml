# It makes a stored file of every kind. tools/keep_release.py ran it.
format: 1
seeds: [0]
chat: {}
data:
  train:
    chains: {chains: &chains {operators: [add, sub], shortest: 6, muls: 3, answers: last}, problems: 40}
    quests: {environment: {name: crafting, max_turns: 2}, problems: 2}
  test:
    chains: {chains: {<<: *chains}, problems: 4}
  validation_problems: 4
shared:
  brief: &brief {max_new_tokens: 26}
  training: &training {steps: 2, prompts_per_step: 2, learning_rate: 1.0e-3, <<: *brief}
  arm: &arm {start: tiny, domains: [chains], training: {<<: *training}}
  advice: &advice {opening: "", failure: "{question} {attempt} critique", sampling: {max_new_tokens: 4}}
models:
  tiny:
    config: {model_type: llama, num_hidden_layers: 1, hidden_size: 16, intermediate_size: 32, num_attention_heads: 2}
    corpus: {task: rethinking, habit: 0.5, rethinks: 0.5}
    warm_start: {steps: 200, prompts_per_step: 32, learning_rate: 2.0e-2}
teachers:
  weak: {<<: *arm, method: grpo}
  named: {before: tiny, after: tiny}
traces:
  attempts: {model: tiny, domains: [chains], samples: 4, sampling: {<<: *brief}}
mined:
  failures: {kind: golden_negatives, traces: attempts, needs_working: false, per_problem: 1}
  lessons: {kind: skills, traces: attempts, annotator: tiny, analysis: {<<: *advice}}
  rates: {kind: pass_rates, traces: attempts}
  pairs: {kind: pairs, traces: attempts}
  repaired:
    kind: repairs
    traces: attempts
    model: tiny
    hint_prompt: "hint {answer} {question}"
    failures: 1
    continuations: 2
    thoughts: {step_ends: [""], conclusion: "Answer: {answer}"}
    sampling: {<<: *brief}
  library:
    kind: patterns
    traces: attempts
    model: tiny
    problems: 8
    actions: [mind each mul, mind each add]
    guiding: {prompt: "{action} {question}", step_ends: [.], judge_prompt: null}
    sampling: {<<: *brief}
  calm: {kind: steering, traces: attempts, model: tiny, step_ends: [.]}
students:
  every_input:
    start: tiny
    domains: [chains]
    pass_rates: rates
    adapter: {rank: 2, merge: false}
    phases:
      - {method: {name: sft, demonstrations: attempts}, training: {<<: *training}}
      - {method: {name: dpo, pairs: pairs}, training: {<<: *training}}
      - {method: {name: heal, repairs: repaired}, training: {<<: *training, steps: 3}}
      - {method: {name: tapo, patterns: library, rollouts: 4}, training: {<<: *training}}
      - {method: {name: seed, skills: lessons, analyser_training: {steps: 1}}, training: {<<: *training}}
      - {method: {name: reflect_rl, negatives: failures}, training: {<<: *training}}
  direct: {<<: *arm, method: {name: direct_opd, teacher: weak}, repeats: 2}
  retrieving: {start: tiny, method: {name: heuristic_retrieval, skills: lessons, top_k: 1}}
  waved: {start: tiny, domains: [chains], method: cyclic_reflex}
  steered: {start: tiny, domains: [chains], method: {name: seal, steering: calm}}
  stopped: {start: tiny, domains: [chains], method: early_stop}
probe: {problems: 2, total_rollouts: 8, <<: *brief}
evaluation: {<<: *brief}
