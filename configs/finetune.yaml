# Fine-tunes a Hugging Face model on your own text:
#   muonctl submit configs/finetune.yaml --set data.train=input.txt --wait
# For LoRA, add: --set 'model.lora={rank: 8}' --set training.muon.lr=1e-3
model: {from: &model distilbert/distilgpt2}
data: {train: input.txt, tokenizer: *model, validation_fraction: 0.02, sequence_length: 128}
training:
  steps: 30
  batch_size: 4
  micro_batch_size: 2
  max_grad_norm: 1.0
  optimizer: muon
  # With this scale, Muon takes the rate that AdamW would.
  muon: {lr: 1e-4, adjust_lr_fn: match_rms_adamw, schedule: &schedule {type: linear, warmup_steps: 3}}
  adamw: {lr: 1e-4, schedule: *schedule}
checkpoint: {keep: 1}
resources: {ranks: 2}
