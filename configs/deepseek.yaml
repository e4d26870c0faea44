# A small mixture of DeepSeek-V3's kind, with latent attention, whose experts a bias balances:
#   muonctl submit configs/deepseek.yaml --set data.train=input.txt --wait
model:
  type: deepseek_v3
  hidden_size: 96
  intermediate_size: 256
  num_hidden_layers: 3
  num_attention_heads: 3
  kv_lora_rank: 48
  qk_nope_head_dim: 16
  qk_rope_head_dim: 16
  v_head_dim: 32
  n_routed_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 64
  # A short run needs a quicker bias than DeepSeek's 0.001.
  router_bias_rate: 0.01
data: {train: input.txt, validation_fraction: 0.05, sequence_length: 64}
training:
  steps: 300
  batch_size: 32
  micro_batch_size: 16
  max_grad_norm: 1.0
  optimizer: muon
  muon:
    lr: 0.02
    per_head: true
    qk_clip: 100
    schedule: &schedule {type: wsd, warmup_steps: 15, decay_phase_ratio: 0.6}
  adamw: {lr: 0.01, betas: [0.9, 0.95], schedule: *schedule}
resources: {ranks: 2}
