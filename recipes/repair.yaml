# SmolLM2 repairs its own failures on real word problems, learns from pairs, and is decoded in three
# other ways. It is a trial of the stages on a published model, far too short to rank the methods.
# docs/explanation/results.md says where to get the files in data/word_problems/.
format: 1
seeds: [0]

chat:
  system: Solve it briefly, one step on each line. End with "The answer is".

data:
  train:
    mawps: {file: data/word_problems/*.jsonl, problems: 200}
  test:
    svamp: {file: data/word_problems/SVAMP.json, problems: 64}

shared:
  room: &room {max_new_tokens: 96}
  lines: &lines {step_ends: ["\n"]}
  budget: &budget {steps: 4, prompts_per_step: 4, learning_rate: 1.0e-5, <<: *room}

models:
  large:
    hub: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951

traces:
  attempts: {model: large, problems: 40, samples: 4, sampling: {<<: *room, temperature: 0.7}}

mined:
  repaired:
    kind: repairs
    traces: attempts
    model: large
    failures: 2
    continuations: 2
    thoughts: {<<: *lines}
    sampling: {<<: *room, temperature: 0.7}
  retried:
    kind: hinted_pairs
    traces: attempts
    model: large
    annotator: large
    per_problem: 1
    analysis: {sampling: {max_new_tokens: 32}}
    sampling: {<<: *room, temperature: 0}
  library:
    kind: patterns
    traces: attempts
    model: large
    problems: 12
    depth: 2
    visits: 3
    guiding: {<<: *lines}
    sampling: {<<: *room, temperature: 0.7}
  calm:
    kind: steering
    traces: attempts
    model: large
    <<: *lines
    # It seldom says "wait", so milder words of going back over things have to do.
    reflection: [^wait, ^however, ^but, ^since, check]

students:
  healed: {start: large, method: {name: heal, repairs: repaired}, training: {<<: *budget}}
  advised: {start: large, method: {name: rpo, pairs: retried}, training: {<<: *budget}}
  waved: {start: large, method: {name: cyclic_reflex, period: 64}}
  steered: {start: large, method: {name: seal, steering: calm}}
  stopped: {start: large, method: early_stop}

probe: {problems: 4, total_rollouts: 4, <<: *room}

evaluation: {max_new_tokens: 160}
