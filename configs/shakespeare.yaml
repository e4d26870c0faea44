# A small Llama on any text, read as bytes:
#   muonctl submit configs/shakespeare.yaml --set data.train=input.txt --wait
name: shakespeare
model:
  type: llama
  vocab_size: 256
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 4
  num_attention_heads: 4
data:
  train: input.txt
  validation_fraction: 0.1
  sequence_length: 128
training:
  steps: 300
  batch_size: 32
  micro_batch_size: 8
  seed: 1
  max_grad_norm: 1.0
  optimizer: muon
  muon:
    lr: 0.02
    weight_decay: 0
    schedule: {type: cosine, warmup_steps: 20}
  adamw:
    lr: 3e-3
    betas: [0.9, 0.95]
    weight_decay: 0
    schedule: {type: cosine, warmup_steps: 20}
checkpoint: {every: 100, keep: 3}
resources: {ranks: 2}
