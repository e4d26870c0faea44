# A ResNet on handwritten digits:
#   pip install scikit-learn
#   muonctl submit examples/tasks/digits_resnet.yaml --wait
model:
  type: python
  entry: digits_resnet.py:build
  args: {width: 32, depth: 2}
data: {workers: 1}
training:
  steps: 200
  batch_size: 96
  micro_batch_size: 32
  eval_every: 50
  optimizer: muon
  muon: {lr: 0.02, schedule: {type: cosine}}
  adamw: {lr: 0.01, schedule: {type: cosine}}
