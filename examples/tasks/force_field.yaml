# An interatomic potential with forces in its loss:
#   muonctl submit examples/tasks/force_field.yaml --wait
model:
  type: python
  entry: force_field.py:build
  args: {width: 32, start_lr: &rate 0.02}
training:
  steps: 400
  batch_size: 12
  micro_batch_size: 4
  eval_every: 100
  optimizer: muon
  muon: {lr: *rate, schedule: {type: cosine}}
  adamw: {lr: 0.005, schedule: {type: cosine}}
