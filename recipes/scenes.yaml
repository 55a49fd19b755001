# SmolVLM-256M learns to count the shapes in generated pictures. It needs no data.
# `make scenes` runs this, and writes its table in docs/explanation/results.md.
format: 1
seeds: [0]

chat:
  # One tile of 256 pixels, in place of 17 of 512, which would take a CPU a minute for each picture.
  image_options:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

data:
  train:
    scenes: {scenes: &shapes {questions: [count], fewest_shapes: 1, pixels: 256, digit_size: 0}, problems: 300}
    shuffled: {scenes: {<<: *shapes, seed: 1}, problems: 300, shuffle_images: true}
  test:
    scenes: {scenes: *shapes, problems: 150}
    shuffled: {scenes: *shapes, problems: 150, shuffle_images: true}
  validation_problems: 120

models:
  seer:
    hub: HuggingFaceTB/SmolVLM-256M-Instruct
    revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3

students:
  taught: &taught
    start: seer
    method: sft
    domains: [scenes]
    training: {steps: 20, prompts_per_step: 12, learning_rate: 5.0e-5, warmup_steps: 2, decay: linear, max_new_tokens: 12}
    validation: {every_steps: 20}
  taught_on_shuffled: {<<: *taught, domains: [shuffled]}

claims:
  taught:
    says: Training on pictures teaches the model to read them
    benchmark: scenes
    beats: [seer]
    control: taught_on_shuffled
    control_has: other problems' pictures

probe: false
drift: false

evaluation: {max_new_tokens: 16}
