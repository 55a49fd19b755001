# SmolLM2 repairs its own failures, learns from pairs, and is decoded in three other ways.
# It is a trial of the stages on a real model, far too short to rank the methods.
format: 1
seeds: [0]

chat:
  system: Solve it briefly, one step on each line. End with "The answer is".

data:
  train:
    words: {generator: arithmetic, problems: 60}
  test:
    words: {generator: arithmetic, problems: 24}
  validation_problems: 0

shared:
  room: &room {max_new_tokens: 96}
  lines: &lines ["\n"]
  budget: &budget {steps: 3, prompts_per_step: 2, learning_rate: 1.0e-5, <<: *room}

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac

teachers: {}

traces:
  attempts: {model: small, problems: 24, samples: 4, sampling: {<<: *room, temperature: 0.7}}

mined:
  repaired:
    kind: repairs
    traces: attempts
    teacher: small
    failures: 2
    continuations: 2
    thoughts: {step_ends: *lines}
    sampling: {<<: *room, temperature: 0.7}
  retried: {kind: hinted_pairs, traces: attempts, model: small, critic: small, per_problem: 2, analysis: {sampling: {max_new_tokens: 32}}, sampling: {<<: *room, temperature: 0}}
  library: {kind: patterns, traces: attempts, model: small, problems: 12, depth: 2, visits: 3, sampling: {<<: *room, temperature: 0.7}}
  # It seldom says "wait", so milder words of going back over things have to do.
  calm: {kind: steering, traces: attempts, model: small, step_ends: *lines, reflection: [^wait, ^however, ^but, ^since, check]}

students:
  healed: {start: small, method: {name: heal, repairs: repaired}, training: {<<: *budget}}
  advised: {start: small, method: {name: rpo, pairs: retried}, training: {<<: *budget}}
  waved: {start: small, method: {name: cyclic_reflex, period: 64}}
  steered: {start: small, method: {name: seal, steering: calm}}
  stopped: {start: small, method: early_stop}

probe: {problems: 4, rollouts: 4, <<: *room}

evaluation: {<<: *room}
