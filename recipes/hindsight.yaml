# SEED on episodes of three messages, which end on a review that gives the right teams.
# `make hindsight` runs this, and writes its row in docs/explanation/results.md.
format: 1
seeds: [0, 1, 2]

chat:
  system: >-
    Name the team for this message: delivery, returns, billing, repairs, stock, offers, advice or
    safety.

data:
  train:
    queues:
      generator: tickets
      problems: 620
      environment: &quiz {name: quiz, options: {questions: 3, review: true}}
  test:
    queues: {generator: tickets, problems: 620, environment: {<<: *quiz}}
  validation_problems: 300

shared:
  schedule: &schedule {warmup_steps: 2, decay: linear}
  budget: &budget
    <<: *schedule
    flop_budget: 1.2e+13
    prompts_per_step: 3
    learning_rate: 3.0e-5
    max_new_tokens: 4
  hindsight: &hindsight
    name: seed
    skills: lessons
    rollouts: 4
    weight: 1
    kl: 0.3  # without it, the hindsight term makes the rarer teams vanish
    library: fixed  # when the policy was taught to write skills, it began to write them as its turns
    analyser_training: null
    prompt: "{skill}\nuser\n{question}"

models:
  small:
    hub: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    warm_start: {<<: *schedule, steps: 20, prompts_per_step: 3, learning_rate: 1.0e-4}
  large:
    hub: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951

traces:
  own_episodes: {model: small, sampling: {max_new_tokens: 4}}

mined:
  lessons:  # a skill restates the review, which is all that so small a model can write and use
    kind: skills
    traces: own_episodes
    annotator: large
    analysis:
      success: &restate "{question}\n{attempt}\n\nRepeat the review word for word."
      failure: *restate
      opening: "Review:\nuser"
      sampling: {max_new_tokens: 64}

students:
  hindsight: {start: small, method: {<<: *hindsight}, training: {<<: *budget}}
  hindsight_on_others:
    start: small
    method: {<<: *hindsight, shuffled: true}
    training: {<<: *budget}
  reinforced: {start: small, method: {name: grpo, rollouts: 8}, training: {<<: *budget}}

claims:
  hindsight:
    says: Hindsight on its own episodes teaches a model more than their rewards do
    benchmark: queues
    beats: [reinforced]
    control: hindsight_on_others
    control_has: another episode's skill

drift: false

evaluation: {max_new_tokens: 4}
