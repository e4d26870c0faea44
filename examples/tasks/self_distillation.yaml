# Self-distillation with an EMA teacher, which stops once the teacher's F1 has ceased to rise:
#   pip install scikit-learn
#   muonctl submit examples/tasks/self_distillation.yaml --wait
model:
  type: python
  entry: self_distillation.py:build
  args: {width: 64, decay: 0.95}
training:
  steps: 600
  batch_size: 96
  micro_batch_size: 32
  eval_every: 25
  best: {metric: val_f1, goal: max}
  stop_after_evaluations: 4
  optimizer: muon
  muon: {lr: 0.02}
  adamw: {lr: 0.01}
checkpoint: {keep_best: 1}
