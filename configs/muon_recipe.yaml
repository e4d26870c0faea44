# The best Muon recipe that benchmarks/convergence.py found for this model on Tiny Shakespeare:
#   muonctl submit configs/muon_recipe.yaml --set data.train=input.txt --wait
model: {type: llama, hidden_size: 96, intermediate_size: 256, num_hidden_layers: 3, num_attention_heads: 3}
data: {train: input.txt, validation_fraction: 0.05, sequence_length: 64}
training:
  steps: 145
  batch_size: 32
  micro_batch_size: 32
  max_grad_norm: 1.0
  stats_every: 0
  optimizer: muon
  muon:
    lr: 0.045
    momentum: 0.7
    normuon_beta2: 0.95
    per_head: true
    weight_decay: 0.03
    schedule: &schedule {type: wsd, decay_phase_ratio: 0.75}
  adamw: {lr: 0.02, betas: [0.9, 0.95], weight_decay: 0.03, schedule: *schedule}
