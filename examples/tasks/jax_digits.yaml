# A JAX loss on handwritten digits:
#   pip install jax scikit-learn
#   muonctl submit examples/tasks/jax_digits.yaml --wait
model:
  type: python
  entry: jax_digits.py:build
  args: {width: 96}
training:
  steps: 200
  batch_size: 96
  micro_batch_size: 32
  eval_every: 50
  optimizer: muon
  muon: {lr: 0.02, schedule: {type: cosine}}
  adamw: {lr: 0.01, schedule: {type: cosine}}
