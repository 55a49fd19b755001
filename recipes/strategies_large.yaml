# The strategies of the recipe `strategies` on SmolLM2-1.7B, with sums that it often gets wrong.
# It needs reasoning-gym and 20 GB of memory. `make strategies_large` runs this, and writes its
# table in docs/explanation/results.md.
format: 1
seeds: [0]

chat:
  system: Solve it briefly.

data:
  seed: 11
  train:
    sums: &sums
      reasoning_gym: chain_sum
      options: {min_terms: 3, max_terms: 4, min_digits: 1, max_digits: 2}
      grader: numeric
      problems: 60
    tickets: {generator: tickets, problems: 24}  # the other task that `prompt_bridge` needs
  test:
    sums: {<<: *sums, problems: 24}
  validation_problems: 16

shared:
  search: &search
    problems: 8
    sampling: {max_new_tokens: 48, temperature: 0, batch_rows: 24}
    writing: {max_new_tokens: 96, batch_rows: 24}
  searching: &searching {start: large, domains: [sums]}

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  large:
    hub: HuggingFaceTB/SmolLM2-1.7B-Instruct
    revision: 31b70e2e869a7173562077fd711b654946d38674

students:
  voted: {start: large, method: {name: majority_vote, samples: 16}}
  refined: {start: large, method: {name: self_refine, rounds: 1}}
  assessed: {start: large, method: pr_cot}
  coached: {start: large, method: {name: socratic, rounds: 1}}
  principled: {start: large, method: constitution}
  guarded:
    start: large
    method:
      name: guarded_revision
      memory:
        - Work from left to right, one step at a time.
        - Taking a larger number from a smaller one gives a negative number.
  debated: {start: large, method: {name: debate, rounds: 2}}
  deliberated: {start: large, method: deliberation}
  contrasted: {start: large, method: {name: self_contrast, approaches: 4}}
  advised: {<<: *searching, method: {name: agent_pro, <<: *search, depth: 1, tries: 2}}
  guided:
    <<: *searching
    method: {name: rot, <<: *search, problems: 4, depth: 2, states: 4, sampling: {max_new_tokens: 48, batch_rows: 24}}
  bridged:
    start: large
    method:
      name: prompt_bridge
      <<: *search
      source: small
      instruction: Work out the sum in one line, and end on the number.
      sampling: {max_new_tokens: 48, temperature: 0, batch_rows: 4}
      writing: {max_new_tokens: 96, batch_rows: 2}
      tasks: [tickets]
      rounds: 1

probe: false
rivals: false
drift: false

evaluation: {max_new_tokens: 96, batch_rows: 16}
