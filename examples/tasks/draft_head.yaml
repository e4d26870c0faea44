# A draft head for speculative decoding. The first command records a frozen model's hidden states:
#   python examples/tasks/draft_head.py distilbert/distilgpt2 input.txt examples/tasks/made/states
#   muonctl submit examples/tasks/draft_head.yaml --wait
model:
  type: python
  entry: draft_head.py:build
  args: {states: made/states, width: 128}
data: {workers: 1, validation_fraction: 0.1}
training:
  steps: 100
  batch_size: 12
  micro_batch_size: 4
  max_grad_norm: 1.0
  optimizer: muon
  muon: {lr: 0.01, schedule: {type: cosine}}
  adamw: {lr: 0.003, schedule: {type: cosine}}
