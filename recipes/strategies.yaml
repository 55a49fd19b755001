# Every strategy for single answers on SmolLM2-360M, beside a majority vote. Nothing is trained, and
# no prompt was tuned. `make strategies` runs this, and writes its table in
# docs/explanation/results.md.
format: 1
seeds: [0]

chat:
  system: Solve it briefly.

data:
  seed: 11
  train:
    arithmetic: {generator: arithmetic, problems: 100, max_operations: 1}
    tickets: {generator: tickets, problems: 40}  # the other task that `prompt_bridge` needs
  test:
    arithmetic: {generator: arithmetic, problems: 40, max_operations: 1}
  validation_problems: 32

shared:
  search: &search
    problems: 12
    sampling: {max_new_tokens: 64, temperature: 0}
    writing: {max_new_tokens: 96}
  searching: &searching {start: large, domains: [arithmetic]}

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  large:
    hub: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951

students:
  voted: {start: large, method: {name: majority_vote, samples: 12}}
  refined: {start: large, method: {name: self_refine, rounds: 2}}
  assessed: {start: large, method: pr_cot}
  coached: {start: large, method: {name: socratic, rounds: 2}}
  principled: {start: large, method: constitution}
  guarded:
    start: large
    method:
      name: guarded_revision
      memory:
        - To find how many there were at first, undo what happened.
        - To share things equally, divide.
        - To find how many more one has than another, subtract.
  debated: {start: large, method: {name: debate, rounds: 2}}
  deliberated: {start: large, method: deliberation}
  contrasted: {start: large, method: {name: self_contrast, approaches: 4}}
  advised: {<<: *searching, method: {name: agent_pro, <<: *search, depth: 2, tries: 2}}
  guided:
    <<: *searching
    method: {name: rot, <<: *search, problems: 6, depth: 2, states: 6, sampling: {max_new_tokens: 64}}
  bridged:
    start: large
    method:
      name: prompt_bridge
      <<: *search
      source: small
      instruction: Work out the sum in one line, and end on the number.
      tasks: [tickets]
      rounds: 2

probe: false
drift: false

evaluation: {max_new_tokens: 96, batch_rows: 120}  # so many rows take 16 GB
