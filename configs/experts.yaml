# A small mixture of experts in BF16 under NorMuon, with no rank holding the whole model:
#   muonctl submit configs/experts.yaml --set data.train=input.txt --wait
model:
  type: qwen3_moe
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 2
  num_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 96
  router_aux_loss_coef: 0.01
data: {train: input.txt, validation_fraction: 0.05, sequence_length: 128}
training:
  steps: 300
  batch_size: 16
  precision: bf16
  optimizer: muon
  muon: {preset: dion, normuon_beta2: 0.95, schedule: {type: wsd, warmup_steps: 20, decay_phase_ratio: 0.3}}
  adamw: {lr: 3e-3}
resources: {ranks: 2, weights: sharded}
